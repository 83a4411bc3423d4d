from pathlib import Path

import pytest

from tests.surface import surface


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("surface-*.txt")), ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_there(release, monkeypatch):
    monkeypatch.setattr("sys.argv", ["prune-kit"])
    assert not set(release.read_text("utf-8").splitlines()) - set(surface())
