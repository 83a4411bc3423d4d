import platform
from pathlib import Path

import pytest
import torch

from prune_kit.compat.heap import release_free_memory


def resident_mib():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_gaps_between_tensors_go_back_to_the_system():
    tensors = [torch.ones(2**14) for _ in range(2048)]  # 128 MiB
    del tensors[::2]
    before = resident_mib()
    release_free_memory()
    assert before - resident_mib() > 32
