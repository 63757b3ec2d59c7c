import json
import shutil

import pytest

from bus_seg import InputError, Predictor
from bus_seg.inference.runs import find_members
from tests.support import get_cli_error, read_csv, run_cli


@pytest.mark.parametrize(
    "change",
    [
        {"_target_": "builtins.dict"},
        {"extra": [{"_target_": "builtins.dict"}]},
        {"encoder": "${oc.env:HOME}"},
        {"pretrained": "other.pt"},
        {"_args_": [1]},
    ],
)
def test_untrusted_run_cannot_name_code_or_files(run, tmp_path, change):
    card = shutil.copytree(run, tmp_path / "run") / "model.json"
    content = json.loads(card.read_text())
    content["module"]["network"] |= change
    card.write_text(json.dumps(content))
    with pytest.raises(InputError, match="--trust"):
        Predictor.load(card.parent)


def test_missing_model_and_newer_format_are_reported(tmp_path):
    assert "holds no trained model" in get_cli_error("predict", tmp_path, "a.png", "--out", tmp_path)
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    assert "Upgrade bus_seg" in get_cli_error("predict", tmp_path, "a.png", "--out", tmp_path)


def test_failed_and_unfinished_runs_are_named_and_skipped(run, phantoms, tmp_path, capfd):
    """One job failed in training, one failed while scoring with other settings, and one was killed."""
    finished = shutil.copytree(run, tmp_path / "runs/seed0-repeat")
    for name in ("seed0", "seed1", "seed2"):
        (tmp_path / "runs" / name).mkdir()
        shutil.copy(run / "job.json", tmp_path / "runs" / name)
    for name in ("seed0", "seed1"):
        (tmp_path / "runs" / name / "failure.txt").write_text("Out of memory")
    (tmp_path / "runs/seed1/model.json").write_text(
        (run / "model.json").read_text().replace('"size": 32', '"size": 64')
    )
    run_cli("predict", tmp_path / "runs", min(phantoms.glob("images/*")), "--out", tmp_path / "out")
    assert len(read_csv(tmp_path / "out/images.csv")) == 1
    messages = capfd.readouterr().err
    assert messages.count("skipped, since the run failed") == 2
    assert "seed2: skipped, since the run is unfinished" in messages
    assert [member.path for member in find_members(tmp_path / "runs")] == [finished]
    shutil.rmtree(finished)
    assert "repeat its train command" in get_cli_error("predict", tmp_path / "runs", "a.png", "--out", tmp_path / "out")
