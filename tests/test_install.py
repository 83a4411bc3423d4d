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


def test_imports_point_one_way():
    levels = {
        "ops": 0,
        "graph": 0,
        "reporting": 2,
        "__init__": 3,
        "callbacks": 4,
        "recipes": 5,
        "cli": 6,
        "__main__": 7,
    }
    for path in PACKAGE.rglob("*.py"):
        own = levels.get(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), 1)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("prune_kit."):
                assert levels.get(node.module.split(".")[1], 1) <= own, f"{path.name} imports {node.module}"
