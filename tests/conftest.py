import gc
import os
import sys

# Where Python is told to keep no bytecode, each worker and each subprocess would compile PyTorch anew, for 20 s.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A full collection walks every object of every library, and by default the tests set off hundreds.
gc.set_threshold(50_000, 20, 20)

import pytest  # noqa: E402
import torch  # noqa: E402

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """`--dist worksteal`, so that no worker idles at the end. In `addopts`, it would make xdist a requirement."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getvalue("dist") == "load" else None


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def brief_recovery(monkeypatch):
    """For tests in which the default recovery must run, but need not achieve anything."""
    monkeypatch.setattr("prune_kit.calibration.budget.MOST_STEPS", 25)
