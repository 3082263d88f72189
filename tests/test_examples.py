"""The examples, run as a reader would run them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import programs
import pytest

ROOT = Path(__file__).parents[1]
ACCURATE = r"held-out accuracy: (9[5-9]|100)\."
SLOW = ("with_lightning", "fsdp", "subgroups", "batch_inference")
EXAMPLES = {
    "fault_tolerant": rf"(?s)SIGKILL.*resumed after step 150.*node-1 is gone.*resumed after step 30[01].*{ACCURATE}",
    "existing_script": r"slope: 3\.00",
    "with_lightning": rf"(?s)starting at step 0.*SIGKILL.*starting at step [1-9].*{ACCURATE}",
    "fsdp": r"(?s)resumed after step 39.*loss: 0\.0",
    "subgroups": r"sums: \[1, 1, 5, 5\]",
    "batch_inference": r"(?s)SIGKILL.*node-1 is gone.*20 files, with every sample once and in order: True",
}
if os.environ.get("ALL_EXAMPLES"):  # `make examples`. The first two download a model.
    EXAMPLES["with_transformers"] = (
        r"(?s)at step 0.*SIGKILL.*at step [123]\n.*node-1 is gone.*at step 20.*adapter is in"
    )
    EXAMPLES["sft_then_dpo"] = r"(?s)SIGKILL.*SFT starts at step 6.*DPO starts at step [12].*adapter is in"
    EXAMPLES["image_spec"] = "4 workers took part"


@pytest.mark.trainers
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.long) if name in SLOW else name for name in EXAMPLES],
)
def test_example(name, tmp_path):
    output = programs.run(ROOT / f"examples/{name}.py", cwd=tmp_path, env={"FLYTE_ELASTIC_SEPARATE_FOLDERS": "1"})
    assert re.search(EXAMPLES[name], output), output


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_main_example_runs_when_installed_elsewhere(source, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT / "flytekitplugins_elastic", checkout / "flytekitplugins_elastic", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "examples/workflow.py"):
        shutil.copy(ROOT / name, checkout)
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=checkout, check=True)
        package = f"git+{checkout.as_uri()}"
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", package], check=True
    )
    shutil.move(checkout / "workflow.py", tmp_path)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = programs.run(
        sys.executable, "-c", "import flytekitplugins_elastic as p; print(*p.__path__)", env=env, cwd=tmp_path
    )
    assert Path(where.strip(), "py.typed").is_relative_to(tmp_path / "site")
    assert Path(where.strip(), "py.typed").exists()
    assert re.search(ACCURATE, programs.run("workflow.py", env=env, cwd=tmp_path))
