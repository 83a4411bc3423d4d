import pytest
import torch
from torch import nn

from prune_kit.model.example import Example
from prune_kit.reporting.table import format_table, measure


def test_measure_counts_by_hand_and_touches_nothing(device, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 64, 3, bias=False), nn.BatchNorm2d(64), nn.Dropout()).to(device)
    nn.init.zeros_(model[0].weight[:16])
    images = torch.randn(2, 3, 10, 10, device=device)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()

    figures, _ = measure(model, model, Example((images,)))

    assert figures["params"] == 64 * 27 + 2 * 64
    assert figures["zeros"] == 0.25
    assert figures["macs"] == 8 * 8 * 64 * 27
    torch.save(state, tmp_path / "archive.pt")
    assert figures["file_bytes"] == pytest.approx((tmp_path / "archive.pt").stat().st_size, rel=0.05)
    assert figures["latency"] > 0
    assert "input 2×3×10×10" in figures["setting"]
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


BEFORE = {"params": 11_200_000, "macs": 2e9, "file_bytes": 44_800_000, "latency": 0.02, "setting": "on CPU"}


def test_table_sets_before_beside_after():
    after = {"params": 560_000, "macs": 5e8, "file_bytes": 2_240_000, "latency": 0.008, "setting": "on CPU"}
    assert format_table(BEFORE, after, "val_acc", 0.95, 0.9375).splitlines() == [
        "               Before      After    Change",
        "Parameters    11.20 M   560.00 k     0.05×",
        "MACs           2.00 G   500.00 M     0.25×",
        "File size    44.80 MB    2.24 MB     0.05×",
        "Latency      20.00 ms    8.00 ms     0.40×",
        "val_acc        0.9500     0.9375   -0.0125",
        "MACs: one sample. Latency: median, on CPU.",
    ]


def test_table_says_that_zeros_alone_gain_nothing():
    table = format_table(BEFORE, BEFORE | {"zeros": 0.8}, "val_acc", None, 0.9)
    assert "80.0% of the weights are zero" in table
    assert "zeros alone" in table
    assert table.splitlines()[5].split() == ["val_acc", "-", "0.9000"]


def test_a_resize_is_not_taken_for_zeros():
    assert "zeros alone" not in format_table(BEFORE, BEFORE | {"macs": 1e9, "zeros": 0.0})
