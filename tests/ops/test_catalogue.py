import json
import sys

import pytest
import torch
from timm.models import VisionTransformer

from benchmarks import catalogue, categories
from benchmarks.__main__ import main
from benchmarks.categories import filter_iteration
from benchmarks.peer import peer_pruned
from prune_kit.ops.launch import compile_kernel

NAP = '''"""Naps of two lengths."""
import time
from benchmarks.catalogue import compare, wall_times

NEEDS_GPU = False

def run():
    naps = {"short": lambda: None, "long": lambda: time.sleep(0.002)}
    yield from compare("nap", wall_times(naps, rounds=2, calls=2), ours="short")
    yield {"top1": 94.64}
'''


@pytest.fixture
def own_categories(tmp_path, monkeypatch):
    (tmp_path / "nap.py").write_text(NAP)
    (tmp_path / "heavy.py").write_text('"""Heavy."""\nNEEDS_GPU = True')
    monkeypatch.setattr(categories, "__path__", [str(tmp_path)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    yield
    for name in ("nap", "heavy"):
        sys.modules.pop(f"{categories.__name__}.{name}", None)


def test_a_new_module_is_a_category(own_categories, tmp_path, capsys):
    main(["--json", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    short, long, accuracy = report["categories"]["nap"]
    assert short["over_ours"] == 1 and long["p10_us"] >= 2000 and accuracy == {"top1": 94.64}
    assert report["environment"]["torch"] == torch.__version__
    output = capsys.readouterr().out
    assert "## nap: Naps of two lengths." in output and "| 94.64 |" in output and "Skipped" in output


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["nip"], "choose from heavy, nap"), (["heavy"], "needs an NVIDIA GPU"), (["--json", "no/such/x"], "folder")],
)
def test_bad_arguments(own_categories, capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_rates_and_floor(monkeypatch):
    monkeypatch.setattr(catalogue, "bandwidth", lambda: 4e6)
    (row,) = catalogue.compare("copy", {"slow": [9, 10, 50]}, cost=catalogue.Cost(12_000_000, 8_000_000, 30_000))
    assert [row[key] for key in ("median_us", "GB/s", "Gop/s", "floor_us", "over_floor")] == [10, 2000, 3, 5, 2]


@pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with PyTorch's CUDA build")
@pytest.mark.parametrize("layout", ["KCRS", "KRSC"])
def test_filter_iteration_kernels_compile(layout):
    cubin = compile_kernel(filter_iteration.plan("shared_tiles", (64, 64, 3, 3), layout).kernel, "sm_90")
    assert all(name.encode() in cubin for name in filter_iteration.PAIRS_PER_BLOCK)


def test_rows_are_printed_though_a_later_one_fails(own_categories, tmp_path, capsys):
    (tmp_path / "nap.py").write_text(NAP + "    raise MemoryError\n")
    with pytest.raises(MemoryError):
        main(["nap"])
    assert "| 94.64 |" in capsys.readouterr().out


def test_the_peer_cuts_a_vits_heads_and_mlps():
    image = torch.randn(1, 3, 8, 8)
    small = peer_pruned(VisionTransformer(8, 4, embed_dim=32, depth=1, num_heads=4), image, 0.5, round_to=8)
    block = small.blocks[0]
    assert (block.attn.num_heads, block.mlp.fc1.weight.shape, small(image).shape) == (2, (64, 32), (1, 1000))
