"""With no options, pretrained weights are cut in one refitted event, and random ones on the ramp."""

import collections
import dataclasses
import functools
import math
import types

import pytest
import torch
import torchvision
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from prune_kit.callbacks import PruningCallback, refitting
from prune_kit.callbacks.refitting import have_learnt
from prune_kit.engine.refitting import Refitter
from tests.callbacks.helpers import Module, Network, Watch, fit, loader, samples, share_of_macs
from tests.callbacks.test_masks import Manual
from tests.helpers import relative_error, same_state

EPOCHS = 8  # of 4 batches


@functools.cache
def trained_weights():
    fit(module := Module(), max_epochs=10)
    return module.state_dict()


def trained(build=Module):
    module = build()
    module.load_state_dict(trained_weights())
    return module


def new_head(build=Module):
    module = trained(build)
    module.network.head.weight.data = module.network.head.weight.data.roll(2, 0) / 10
    return module


class ReturnsDict(Module):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "count": len(batch[0])}


def events(module, *callbacks, options=None, **trainer):
    """The steps before which the model was cut."""
    pruning = PruningCallback(keep_macs=0.25, verbose=False, **(options or {}))
    watch = Watch(lambda trainer: (pruning.pruner.progress, trainer.global_step))
    fit(module, pruning, watch, *callbacks, **{"max_epochs": EPOCHS, "limit_val_batches": 0} | trainer)
    assert share_of_macs(pruning.pruner.shrink().network) <= 0.25
    return sorted(step for progress, step in dict(reversed(watch.seen)).items() if progress)


@pytest.mark.parametrize("build", [Module, Manual, ReturnsDict])
def test_a_trained_model_gets_one_event_at_once(device, build):
    assert events(trained(build), accelerator=device.type) == [0]


@pytest.mark.parametrize(
    ("length", "step"),
    [({}, 14), ({"max_epochs": 5}, 9), ({"max_epochs": 2}, 3), ({"max_epochs": 1}, 1), ({"max_steps": 12}, 5)],
    ids=str,
)
def test_a_new_head_trains_before_the_one_event(length, step):
    assert events(new_head(), **length) == [step]


class Stalls(Module):
    def validation_step(self, batch):
        self.log("score", float(min(self.current_epoch, 1)))


def test_a_model_that_has_stopped_learning_is_cut_at_once_and_also_when_resumed():
    def run(**options):
        pruning, stopping = PruningCallback(keep_macs=0.25, verbose=False), EarlyStopping("score", 0, 2, mode="max")
        saving = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        fit(new_head(Stalls), pruning, stopping, saving, max_epochs=100, enable_checkpointing=True, **options)
        return [row["progress"] for row in pruning.history]

    # The best at epoch 1, and two that are no better. On target, the first score is the best.
    assert run() == run(ckpt_path="epoch=2.ckpt") == run(ckpt_path="epoch=3.ckpt") == [0] * 4 + [1] * 3


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    labels: torch.Tensor
    images: torch.Tensor


class OnNamedParts(Module):
    def training_step(self, batch):
        parts = batch if isinstance(batch, dict) else vars(batch)
        return super().training_step((parts["images"], parts["labels"]))


@pytest.mark.parametrize("kind", [dict, Batch])
def test_the_form_of_a_batch_makes_no_difference(kind):
    def collate(rows):
        images, labels = torch.utils.data.default_collate(rows)
        return kind(ids=torch.arange(len(rows)), labels=labels, images=images)

    events(plain := trained(), max_epochs=1)
    assert events(named := trained(OnNamedParts), data=loader(collate_fn=collate), max_epochs=1) == [0]
    assert same_state(named, plain.state_dict())


class OwnIterator:
    """It also writes each batch into the same buffer."""

    def __len__(self):
        return 4

    def __iter__(self):
        self.left, self.buffer = iter(loader()), torch.empty(8, 3, 6, 6)
        return self

    def __next__(self):
        images, labels = next(self.left)
        return self.buffer.copy_(images), labels


class Once(IterableDataset):
    def __init__(self):
        self.left = zip(*samples())

    def __iter__(self):
        return self.left


@pytest.mark.parametrize("data", [OwnIterator, lambda: DataLoader(Once(), 8)], ids=["iterator", "stream"])
def test_a_loader_that_cannot_be_read_twice_loses_no_batch(data):
    events(plain := trained(), max_epochs=1)
    assert events(module := trained(), data=data(), max_epochs=1) == [0]
    assert same_state(module, plain.state_dict())


@pytest.mark.parametrize("arch", ["mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_random_weights_have_learnt_nothing(arch):
    assert not have_learnt(weight for weight in torchvision.models.get_model(arch).parameters() if weight.ndim > 1)


def test_an_average_starts_again_from_the_refit():
    def error(*callbacks):
        events(
            module := trained(lambda: Module(lambda weights: torch.optim.SGD(weights, 0.0))), *callbacks, max_steps=20
        )
        return relative_error(module.eval().network(samples()[0]), trained().eval().network(samples()[0]))

    assert error(EMAWeightAveraging(decay=0.9999)) < 2 * error()


def test_that_event_keeps_the_output():
    def error(**options):
        module, images = trained(lambda: Module(lambda weights: torch.optim.SGD(weights, 0.0))), samples()[0]
        events(module, options=options)
        return relative_error(module.eval().network(images), trained().eval().network(images))

    assert error() < error(calibration_batches=0) / 3


@pytest.mark.parametrize(
    ("build", "options", "trainer"),
    [
        (Module, {}, {}),
        (trained, {"calibration_batches": 0}, {}),
        (trained, {"criterion": "l1"}, {}),
        (trained, {"end_epoch": 4}, {}),
    ],
)
def test_all_else_gets_the_ramp(build, options, trainer):
    assert len(events(build(), options=options, **trainer)) > 2


def test_a_refit_that_fails_gives_way_to_the_ramp(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Refitter, "repair", refuse)
    with pytest.warns(UserWarning, match="pruned on the ramp: OutOfMemoryError: no room"):
        assert len(events(trained())) > 2
    with pytest.raises(torch.OutOfMemoryError):
        events(trained(), options={"calibration_batches": 4})


@pytest.mark.parametrize("build", [Module, trained, new_head])
def test_a_resumed_run_keeps_its_choice(build):
    saving = ModelCheckpoint(".", "{step}", save_top_k=-1)
    events(unbroken := build(), saving, enable_checkpointing=True)
    for step in (4, 16):  # before the first event, and after it
        events(resumed := Module(), ckpt_path=f"step={step}.ckpt")
        assert same_state(resumed, unbroken.state_dict())


class Consuming(Module):
    def training_step(self, batch):
        return super().training_step((batch.pop("images").div_(2), batch.pop("labels")))


def test_a_step_may_consume_its_batch():
    def collate(rows):
        images, labels = torch.utils.data.default_collate(rows)
        return collections.UserDict(images=2 * images, labels=labels)  # as a tokenizer's output is

    events(plain := trained(), max_epochs=1)
    assert events(consuming := trained(Consuming), data=loader(collate_fn=collate), max_epochs=1) == [0]
    assert same_state(consuming, plain.state_dict())


def stacked(images):
    return torch.stack([torch.as_tensor(image) for image in images])


FORMS = {  # how to pack a batch, and to unpack it
    "numpy": (lambda x, y: (x.numpy(), y.numpy()), lambda batch: batch),
    "numpy_in_an_object": (
        lambda x, y: Batch(None, y.tolist(), x.numpy()),
        lambda batch: (batch.images, batch.labels),
    ),
    "list": (lambda x, y: (list(x), y), lambda batch: batch),
    "list_of_numpy": (lambda x, y: (list(x.numpy()), y.tolist()), lambda batch: batch),
    "detection": (
        lambda x, y: (tuple(x), tuple({"label": label} for label in y)),
        lambda batch: (batch[0], [target["label"] for target in batch[1]]),
    ),
    "pairs": (lambda x, y: list(zip(x, y.tolist())), lambda batch: zip(*batch)),
    "two_views": (lambda x, y: ([x, x.clone()], y), lambda batch: (batch[0][0], batch[1])),
    "like_targets": (
        lambda x, y: [x, torch.zeros_like(x) + y[:, None, None, None]],
        lambda b: (b[0], b[1][:, 0, 0, 0]),
    ),
}


def in_form(name, size=8):
    """A trained module, and its data."""
    pack, unpack = FORMS[name]

    class Unpacking(Module):
        def training_step(self, batch):
            images, labels = unpack(batch)
            return super().training_step((stacked(images), stacked(labels).long()))

    def collate(rows):
        return pack(*torch.utils.data.default_collate(rows))

    return trained(Unpacking), DataLoader(loader().dataset, size, collate_fn=collate)


@pytest.mark.parametrize("form", FORMS)
def test_samples_are_found_in_arrays_and_in_lists(form, monkeypatch):
    monkeypatch.setattr(refitting, "WANTED_SAMPLES", 16)
    events(plain := trained(), max_epochs=1)
    module, data = in_form(form)
    assert events(module, data=data, max_epochs=1) == [0]
    assert same_state(module, plain.state_dict())


@pytest.mark.parametrize("size", [1, 2, 3, 8])  # as many as the views, and as the channels
@pytest.mark.parametrize("form", FORMS)
def test_samples_are_counted_at_any_batch_size(form, size):
    data = in_form(form, size)[1]
    for source in [data] if size < 8 and form in ("pairs", "like_targets") else [data, iter(data)]:
        trainer = types.SimpleNamespace(train_dataloader=source, num_training_batches=math.inf)
        assert refitting.batches_to_refit_on(trainer, next(iter(data))) == math.ceil(2048 / size)


def test_a_step_may_write_to_its_arrays():
    class Halving(Module):
        def training_step(self, batch):
            return super().training_step((torch.from_numpy(batch[0]).div_(2), batch[1]))

    def collate(rows):
        images, labels = torch.utils.data.default_collate(rows)
        return 2 * images.numpy(), labels

    events(plain := trained(), max_epochs=1)
    assert events(module := trained(Halving), data=loader(collate_fn=collate), max_epochs=1) == [0]
    assert same_state(module, plain.state_dict())


def test_a_network_that_takes_a_list_of_images_is_refitted():
    class Stacking(Network):
        def forward(self, images):
            return super().forward(stacked(images))

    module = Module()
    module.network = Stacking()
    assert events(trained(lambda: module), data=in_form("list")[1], max_epochs=1) == [0]
