import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.mark.large
def test_oldest_declared_dependencies_run_the_commands(tmp_path):
    pins = []
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        if not requirement.marker or requirement.marker.evaluate():
            # A pin such as 4.10 means the first build that there is of it, which may be called 4.10.0.82.
            pins.append(f"{requirement.name}=={lowest}.*")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", ROOT, *pins], check=True)
    data = ["dataset=folder", "dataset.root=data", "image_size=64", "trainer.max_epochs=1", "model.pretrained=false"]
    for arguments in (
        ["simulate", "2d", "--cases", "24", "--out", "data"],
        ["train", "model=accurate,fast,yolo11n", *data, "logger=wandb", "logger.offline=true", "report=true"],
        ["export", "runs/default/yolo11n", "--out", "yolo"],
        ["export", "runs/default/fast", "--out", "export"],
        ["predict", "export", "data/images", "--format", "nrrd", "--out", "predictions"],
        ["score", "data", "predictions", "--out", "scores"],
    ):
        subprocess.run([tmp_path / "env/bin/bus-seg", *arguments], check=True, cwd=tmp_path)
    assert len((tmp_path / "scores/cases.csv").read_text().splitlines()) == 25
