"""What can be checked of the kernels with no GPU: that they compile, and that their launches are planned right."""

import dataclasses
import struct
import subprocess
import sys

import pytest
import torch

from prune_kit.ops import filter_sums, masking, patches
from prune_kit.ops import launch as launching
from prune_kit.ops.compiler import nearest_target
from prune_kit.ops.filter_plan import SHIPPED, Path, choose_path, plan_filter_l1, tap_stride
from prune_kit.ops.launch import SOURCES, Kernel, compile_kernel, table_launches
from prune_kit.ops.masking import merged_dims, plan_masks
from prune_kit.ops.resizing import plan_resize, plan_resize_rows
from prune_kit.ops.row_column_sums import plan_row_column_sums, row_column_sums
from tests.ops.helpers import DTYPES

needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with PyTorch's CUDA build")


def meta(*shape, dtype=torch.float32, layout=torch.contiguous_format):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def filter_plan(weights):
    return plan_filter_l1(*zip(*((4096, w.shape, w.stride(), w.dtype) for w in weights)), False)


def mask_launches(*shape, count=1):
    return plan_masks([meta(*shape)] * count, [meta(1, shape[1], 1, dtype=torch.bool)] * count)


def im2col_launch(*shape, itemsize=4):
    window = patches.Window((3, 3), (1, 1), (1, 1), (1, 1))
    return patches.plan_im2col(shape, meta(*shape).stride(), itemsize, window, patches.SHIPPED)


LAUNCHES = {
    "filter_l1": ("Table<Layer>", lambda: filter_plan([meta(4, 4, 3, 3, dtype=d) for d in DTYPES] * 400).launches[0]),
    "masks": ("Table<Masked>", lambda: mask_launches(4, 5, 6, count=1000)[0]),
    "masks-64-bit": ("Table<Masked>", lambda: mask_launches(2**20, 2**12, 2)[0]),
    "row_column_sums": ("Table<Matrix>", lambda: plan_row_column_sums(((4, 4, 1),) * 1000)[0][0]),
    "im2col": ("Geometry", lambda: im2col_launch(2, 64, 56, 56, itemsize=2)),
    "im2col-wide": ("Geometry", lambda: im2col_launch(2, 3, 5, 99_999)),
    **{
        f"resize-{dtype}": (
            "Images",
            lambda dtype=dtype: plan_resize((2, 3, 8, 8), (192, 64, 8, 1), (9, 16), torch.channels_last, dtype),
        )
        for dtype in DTYPES
    },
    **{
        f"resize-rows-{dtype}": (
            "Planes",
            lambda dtype=dtype: plan_resize_rows((2, 3, 8, 8), (6, 6), torch.channels_last, dtype),
        )
        for dtype in DTYPES
    },
}


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_kernel_compiles_and_takes_the_bytes_that_we_pack(tmp_path, name, arch):
    argument_type, plan = LAUNCHES[name]
    launch = plan()
    source = tmp_path / "checked.cu"
    check = f"static_assert(sizeof({argument_type}) == {len(launch.argument)});"
    source.write_text(launch.kernel.source.read_text() + check)
    cubin = compile_kernel(dataclasses.replace(launch.kernel, source=source), arch)
    assert cubin.startswith(b"\x7fELF") and launch.kernel.name.encode() in cubin


@needs_nvrtc
def test_a_failed_build_gives_the_compilers_message(tmp_path):
    (tmp_path / "broken.cu").write_text("__global__ void broken() { undeclared(); }")
    with pytest.raises(RuntimeError, match=r"(?s)could not build its CUDA kernel broken for sm_90.*undeclared"):
        compile_kernel(Kernel(tmp_path / "broken.cu", "broken", 32), "sm_90")


@pytest.mark.parametrize(
    ("capability", "target"),
    [(90, "sm_90"), (86, "sm_86"), (103, "sm_100"), (121, "sm_120"), (110, "compute_100"), (130, "compute_120")],
)
def test_the_nearest_architecture_that_runs_is_chosen(capability, target):
    assert nearest_target(capability, [70, 75, 80, 86, 89, 90, 100, 101, 120]) == target


@needs_nvrtc
def test_a_gpu_newer_than_the_compiler_gets_code():
    kernel = LAUNCHES["im2col"][1]().kernel
    assert compile_kernel(kernel, "sm_99") == compile_kernel(kernel, "sm_90")
    ptx = compile_kernel(kernel, "sm_990")
    assert b".entry im2col" in ptx and ptx.endswith(b"\0")


def test_an_old_gpu_gets_the_references_and_one_warning(monkeypatch, device):
    monkeypatch.setattr(launching, "_capability", lambda _: 61)
    monkeypatch.setattr(launching, "_load", lambda *_: pytest.fail("A kernel was loaded."))
    launching._new_enough.cache_clear()
    weight = torch.randn(4, 4, 3, 3, device=device)
    masked, keep = weight.clone(), weight > 0
    with pytest.warns(UserWarning, match="sm_61") as said:
        sums = filter_sums.run_kernel([weight])
        columns = patches.run_kernel(weight, [2, 2])
        masking._run_kernel([masked], [keep])
        masking.MaskApplier([masked], [keep])()
        totals = row_column_sums(sums, [(4, 4, 1)])
    assert len(said) == 1
    torch.testing.assert_close(totals[:4], weight.abs().sum((1, 2, 3)))
    assert torch.equal(columns, torch.nn.functional.unfold(weight, 2)) and torch.equal(masked, weight.relu())


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match='the package "cuda-bindings'):
        compile_kernel(Kernel(SOURCES / "patches.cu", "unbuilt", 32), "sm_90")


def test_importing_loads_no_compiler():
    code = "import sys, prune_kit.ops; sys.exit('cuda.bindings.nvrtc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=SOURCES.parents[1]).returncode == 0


@pytest.mark.parametrize(("count", "expected_launches"), [(1, 1), (64, 1), (65, 1), (742, 1), (743, 2), (3000, 5)])
def test_tables_hold_every_entry_once_and_fit_the_parameter_limit(count, expected_launches):
    entries = [(struct.pack("Q32x", i), i % 7 + 1) for i in range(count)]
    launches = table_launches(Kernel(SOURCES / "filter_sums.cu", "filter_l1", 256), entries)
    assert len(launches) == expected_launches
    found = []
    for launch in launches:
        table, capacity = launch.argument.raw, len(launch.argument) // 44
        assert len(table) + 16 <= 32_764 and f"CAPACITY {capacity}" in launch.kernel.defines
        ends = struct.unpack_from(f"{capacity}I", table)
        assert ends[-1] == launch.blocks
        for i, (start, end) in enumerate(zip((0, *ends), ends)):
            if end != start:
                found.append((table[4 * capacity + 40 * i :][:40], end - start))
    assert found == entries


@pytest.mark.parametrize(
    ("weight", "pointer", "expected"),
    [
        (meta(64, 64, 1, 1), 0, Path.STREAM),
        (meta(63, 5, 1, 1, layout=torch.channels_last), 0, Path.STREAM),
        (meta(64, 64, 3, 3), 0, Path.STAGED),
        (meta(64, 64, 3, 3, layout=torch.channels_last), 0, Path.CHANNEL_QUADS),
        (meta(64, 3, 7, 7, layout=torch.channels_last), 0, Path.PAIRS),
        (meta(64, 64, 3, 3), 8, Path.PAIRS),
        (meta(64, 64, 3, 3, dtype=torch.float16), 8, Path.STAGED),
        (meta(2, 2, 100, 100), 0, Path.PAIRS),
    ],
)
def test_choice_of_path(weight, pointer, expected):
    distance = tap_stride(weight.shape, weight.stride())
    path, pairs = choose_path(pointer, weight.shape, distance, weight.itemsize, SHIPPED)
    assert path == expected
    if path == Path.STAGED:
        assert pairs % 4 == 0 and pairs * weight[0, 0].nbytes <= SHIPPED.threads * SHIPPED.stage_loads * 16


def test_weights_with_gaps_get_no_plan():
    weight = meta(8, 8, 3, 3)
    assert filter_plan([weight[2:5]]).pairs == 24
    for view in (weight[::2], weight[:, :4], weight.transpose(0, 1), weight.double()):
        assert filter_plan([weight, view]) is None


def test_mask_dimensions_merge():
    weight = meta(8, 4, 3, 3, layout=torch.channels_last)
    assert merged_dims(weight, torch.empty_like(weight)) == [(288, 1, 1)]
    assert merged_dims(weight, meta(8, 1, 1, 1)) == [(36, 1, 0), (8, 36, 1)]
    assert merged_dims(weight, meta(1, 4, 1, 1)) == [(4, 1, 1), (72, 4, 0)]


def test_masks_use_64_bits_only_when_needed():
    assert "INDEX u32" in mask_launches(2048, 512, 9)[0].kernel.defines
    assert "INDEX u64" in mask_launches(2**20, 2**12, 2)[0].kernel.defines


def test_im2col_stages_only_what_fits_shared_memory():
    assert 0 < im2col_launch(2, 64, 56, 56).shared_bytes <= 48 * 1024
    assert 0 < im2col_launch(2, 64, 8, 2000).shared_bytes <= 48 * 1024
    assert im2col_launch(2, 64, 8, 99_999).shared_bytes == 0
