import warnings

import pytest
from PIL import Image

from prune_kit.recipes import ImageFolder

UNTRAINED = "as its constructor made them"
SMALL = "torch.nn.Conv2d --init_args '{in_channels: 3, out_channels: 4, kernel_size: 1}'"


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    return folder


def test_a_folder_starts_no_more_workers_than_the_machine_has_cores(photos):
    data = ImageFolder(root=str(photos), classes=())
    data.setup("fit")
    with warnings.catch_warnings(action="error"):
        assert data.calibration_dataloader().num_workers > 0


def test_export_and_search_say_that_a_model_has_no_weights(command, photos, monkeypatch, capsys):
    assert UNTRAINED in command(f"export {SMALL} --output model.pt2")

    def search(*_, **__):
        raise ValueError(f"Before the search: {capsys.readouterr().out}")

    monkeypatch.setattr("prune_kit.search", search)
    assert UNTRAINED in command(f"search {SMALL} --data photos --data.num_workers 0", fails=True)
