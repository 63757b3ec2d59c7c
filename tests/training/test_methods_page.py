"""Runs the files and commands of docs/methods.md, on a small dataset."""

import re
import shlex
import sys
from pathlib import Path

from tests.support import read_csv, run_cli

PAGE = (Path(__file__).parents[2] / "docs/methods.md").read_text()


def test_methods_page_gives_a_tuned_model_and_both_tables(phantoms, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    small = f"dataset=folder dataset.root={phantoms} image_size=32 trainer.max_epochs=1 model.pretrained=false"
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for old, new in {
        "experiment=paper": f"experiment=paper {small}",
        "n_trials=20": "n_trials=2",
        "seed=0,1,2": "seed=1",
        "segformer": "segformer model.encoder=test_resnet",
    }.items():
        assert old in script
        script = script.replace(old, new)
    for line in script.splitlines():
        command, _, output_file = re.sub(r"\$\(cat (\S+)\)", lambda m: Path(m[1]).read_text(), line).partition(" > ")
        run_cli(*shlex.split(command)[1:])
        if output_file:
            Path(output_file).write_text(capsys.readouterr().out)

    assert re.fullmatch(r"optimizer.lr=[\d.]+ model.network.width=(16|32|64)\n", Path("best.txt").read_text())
    assert "4 jobs: 4 finished" in capsys.readouterr().out
    leaderboard = read_csv(tmp_path / "baselines/tables/leaderboard.csv")
    assert sorted(leaderboard["Model"]) == ["mine", "segformer", "unet", "unetplusplus"]
    ablation = read_csv(tmp_path / "ablation/tables/ablation.csv")
    assert sorted(zip(ablation["loss"], ablation["augment"], strict=True)) == [
        (loss, augment) for loss in ("dice", "hybrid") for augment in ("none", "standard")
    ]
    assert len({path.read_text() for path in tmp_path.glob("runs/*/*/*/*/split.csv")}) == 1
