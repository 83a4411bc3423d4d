import pytest
import torch
import torchvision
from lightning.pytorch import Trainer
from torch import nn

from prune_kit.recipes import Digits, ImageClassifier


def test_small_stem_is_a_3x3_conv_with_no_pooling():
    network = ImageClassifier(num_classes=10, image_shape=(1, 28, 28)).network
    expected = torchvision.models.resnet18(num_classes=10)
    expected.conv1, expected.maxpool = nn.Conv2d(1, 64, 3, 1, 1, bias=False), nn.Identity()
    assert str(network) == str(expected)
    expected.load_state_dict(network.state_dict())


@pytest.mark.parametrize("arch", ["mobilenet_v3_small", "squeezenet1_0", "shufflenet_v2_x0_5", "googlenet"])
@pytest.mark.filterwarnings("ignore:.*self.log", "ignore:The default weight initialization")
def test_a_step_reaches_every_parameter(arch):
    module = ImageClassifier(arch=arch, num_classes=3, image_shape=(1, 32, 32), channels_last=True)
    module.training_step((torch.randn(2, 1, 32, 32), torch.tensor([0, 2]))).backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_pretrained_weights_survive_a_new_head_and_grey_input(monkeypatch):
    pretrained = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pretrained.state_dict())
    module = ImageClassifier(arch="squeezenet1_1", weights="DEFAULT", num_classes=3, image_shape=(1, 96, 96)).eval()
    grey = torch.randn(1, 1, 96, 96)
    expected = pretrained.features(grey.expand(1, 3, 96, 96))
    torch.testing.assert_close(module.network.features(grey), expected, atol=1e-4, rtol=1e-4)
    assert module(grey).shape == (1, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "resnet-18"}, "Did you mean resnet18"),
        ({"arch": "fcn_resnet50"}, "not a torchvision classifier"),
        ({"weights": "imagenet"}, "IMAGENET1K_V1"),
        ({"arch": "squeezenet1_1", "image_shape": (3, 2, 2)}, "can't take images of shape"),
        ({"lr": -1}, "lr must be above 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ImageClassifier(**options)


def test_compiled_training_matches_eager_with_one_graph(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def train(compile):
        torch.manual_seed(0)
        module = ImageClassifier(arch="squeezenet1_1", num_classes=10, image_shape=(1, 16, 16), compile=compile)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        options["precision"] = "64-true"  # TF32 rounds differently from one run to the next
        trainer = Trainer(accelerator=device.type, devices=1, max_epochs=2, limit_train_batches=2, **options)
        trainer.fit(module, Digits(batch_size=8, image_size=16, val_fraction=0.01))
        return module.state_dict()

    with torch.compiler.set_stance(force_backend=backend):
        torch.testing.assert_close(train(True), train(False), atol=1e-3, rtol=1e-3)
    assert len(graphs) == 1
