import pytest

from prune_kit.reporting.metrics import should_rise


@pytest.mark.parametrize(
    ("names", "rises"),
    [
        ("Loss/val top1err val_mse valRMSE val/mae dice_loss val_ppl WER", False),
        ("val_acc terrain_iou val/mIoU mAP50 val_top5 F1Score price_r2", True),
        ("val_score heatmap epoch_time", None),
    ],
)
def test_a_name_tells_which_way_is_better(names, rises):
    assert {name: should_rise(name) for name in names.split()} == dict.fromkeys(names.split(), rises)
