"""Where files go, in which format, and what happens when the disk fails them."""

import argparse
import copy
import enum
import errno
import os
import pickle
import stat
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

from prune_kit import from_pretrained, load, prune, save
from prune_kit.surgery.edits import Resize
from tests.helpers import small_cnn
from tests.tasks.models import bert, sentences

X = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
each_format = pytest.mark.parametrize("name", ["small.pt", "small.safetensors"])


@pytest.fixture(scope="module")
def small():
    return prune(small_cnn(16).eval(), X, keep_macs=0.5)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opens_as(path, model):
    return torch.equal(load(small_cnn(16), path).eval()(X), model(X))


@each_format
def test_a_url_goes_through_fsspec(small, name):
    save(small, f"memory://bucket/{name}")
    assert opens_as(f"memory://bucket/{name}", small) and not os.listdir()
    fsspec.filesystem("memory").rm_file(f"/bucket/{name}")
    with pytest.raises(ValueError, match="nowhere"):
        save(small, f"nowhere://bucket/{name}")
    assert not os.listdir()


@each_format
def test_one_flipped_bit_is_found(small, name):
    save(small, name)
    raw = bytearray(Path(name).read_bytes())
    raw[raw.index(small[1][0].weight.detach().numpy().tobytes()) + 100] ^= 1
    Path(name).write_bytes(raw)
    with pytest.raises(ValueError, match="damaged"):
        load(small_cnn(16), name)


def test_a_file_written_with_no_checksums_opens(small):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save(small, "small.pt")
    assert opens_as("small.pt", small)


@each_format
def test_no_room_is_one_message_and_the_old_file_stays(small, name):
    resource = pytest.importorskip("resource")
    save(small, name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))  # roomy, since pytest's own files fall under it
    try:
        with pytest.raises(OSError, match=f"{name} could not be written: File too large") as caught:
            save(nn.Linear(2**11, 2**11), name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir() == [name] and opens_as(name, small)


def test_overwriting_keeps_the_mode(small):
    Path("small.pt").touch(0o600)
    save(small, "small.pt")
    assert stat.S_IMODE(os.stat("small.pt").st_mode) == 0o600 and opens_as("small.pt", small)


def test_safetensors_holds_the_edits_and_opens_elsewhere(small):
    resized = prune(small, X, keep_macs=1.0).to(memory_format=torch.channels_last)
    Resize("", (8, 8), (6, 6)).apply(resized)
    save(resized, "small.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("small.safetensors"), dict(resized.state_dict()))
    loaded = load(small_cnn(16), "small.safetensors").eval()
    for images in (X, X[..., :6, :6]):
        torch.testing.assert_close(loaded(images), resized(images))


class Mode(enum.Enum):
    FAST = 1


class Settings:
    def __setstate__(self, state):
        pytest.fail("Code from a checkpoint ran.")


def test_objects_among_a_checkpoints_hyperparameters_are_skipped_and_never_run(small):
    settings = Settings()
    settings.rate = 0.1
    values = {"root": Path("data"), "args": argparse.Namespace(out=Path()), "mode": Mode.FAST, "settings": settings}
    checkpoint = {"pytorch-lightning_version": "2.6.0", "state_dict": small.state_dict(), "hyper_parameters": values}
    torch.save(checkpoint, "run.ckpt")
    allowed = set(torch.serialization.get_safe_globals())
    assert opens_as("run.ckpt", small)
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.save(small, "whole.pt")
    with pytest.raises(ValueError, match=r"holds a Python object .*Save the model's state_dict"):
        load(small_cnn(16), "whole.pt")


@pytest.mark.filterwarnings("ignore:The cut had no")
def test_the_pickle_of_a_thinner_hugging_face_model_names_no_prune_kit(tmp_path):
    batch = sentences()
    small = prune(bert("BertForSequenceClassification").eval(), batch, sparsity=0.5, round_to=1)
    pickled = pickle.dumps(small)
    assert b"prune_kit" not in pickled
    pickle.loads(pickled).save_pretrained(tmp_path / "plain")
    copy.deepcopy(small).save_pretrained(tmp_path / "copied")
    loaded = load(bert("BertForSequenceClassification"), tmp_path / "plain")
    for model in (loaded, from_pretrained(tmp_path / "copied")):
        torch.testing.assert_close(model.eval()(**batch).logits, small(**batch).logits)
