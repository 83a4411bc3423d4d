"""The wheel, built from the sdist, works away from the checkout, and imports point one way."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "prune_kit"


def test_the_wheel_is_whole_and_runs_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PACKAGE, source / "prune_kit", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "callbacks", source / "callbacks")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in (source / "prune_kit").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
        archive.extractall(site)

    script = (
        "import sys, prune_kit; assert 'lightning' not in sys.modules; print(prune_kit.__file__);"
        "from prune_kit.cli import main;"
        "sys.exit(main('fit --model.arch squeezenet1_1 --data.image_size 16 --trainer.max_steps 2'.split()))"
    )
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", script], cwd=site, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(site))
    assert list(site.rglob("pruned.pt"))


LOWEST_FIRST = """
    compat ops model graph tasks surgery storage portable exporting calibration recovery importance runtimes dimensions
    options latency planning training engine pruner reporting one_shot tradeoff __init__ callbacks recipes cli __main__
"""


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def all_imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for name in imported(node):
                yield path.relative_to(PACKAGE), name.split(".")


def test_imports_point_one_way():
    levels = LOWEST_FIRST.split()
    assert len(list(PACKAGE.glob("*.py"))) <= 6
    for path, (package, *rest) in all_imports():
        if package == "prune_kit":
            source = rest[0] if rest and rest[0] in levels else "__init__"
            assert levels.index(source) <= levels.index(path.parts[0].removesuffix(".py")), f"{path} imports {rest}"


def test_only_compat_imports_private_names():
    for path, parts in all_imports():
        private = [part for part in parts if part.startswith("_") and not part.endswith("__")]
        assert path.parts[0] == "compat" or not private, f"{path} imports {'.'.join(parts)}"
