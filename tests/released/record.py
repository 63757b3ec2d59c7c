"""Records what a release writes as text, for tests that run without git history and without stored weights.

Usage: python -m tests.released.record VERSION
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file, save_file

from tests.released import inputs

TEXT_FILES = ("job.json", "model.json", "summary.json", "split.csv", "cases.csv", "matches.csv", "history.csv")


def record_release(version):
    """Run in the working directory with the released bus_seg, and write version<N>.json."""
    inputs.write_inputs(Path.cwd())
    record = {"runs": {name: _record_run(name, command) for name, command in inputs.FINISHED[version].items()}}
    record["checkpoint"] = _record_interrupted_run(version)
    if version == 2:
        from bus_seg.training.job import Job

        with mock.patch.object(Job, "rehearse"), mock.patch.object(Job, "run", return_value={"val_dice": 0.0}):
            for name, command in inputs.REQUESTED.items():
                _train(*command, f"name={name}", "report=false")
    paths = sorted(path for path in Path("runs").rglob("*") if path.name in TEXT_FILES)
    record["files"] = {path.as_posix(): _read_compact_text(path) for path in paths}
    Path(__file__).with_name(f"version{version}.json").write_text(json.dumps(record, indent=1) + "\n")


def _train(*overrides):
    from bus_seg.cli.main import main

    with mock.patch.object(sys, "argv", ["bus-seg", "train", *inputs.DATA, *overrides]), suppress(SystemExit):
        main()


def _record_run(name, command):
    """Train a run, replace its weights by generated ones, and return their seed and its prediction."""
    from bus_seg import Predictor

    run, checkpoints = Path(f"runs/default/{name}/folder/seed0"), []

    def save_and_keep(trainer, path, save=Trainer.save_checkpoint, **options):
        save(trainer, path, **options)
        checkpoints.append(torch.load(path))

    with mock.patch.object(Trainer, "save_checkpoint", save_and_keep):
        _train(*command)
    state = {key: tensor.clone() for key, tensor in load_file(run / "weights.safetensors").items()}
    for seed in range(100):
        save_file(inputs.generate_weights(state, seed), run / "weights.safetensors")
        mask = Predictor.load(run)("data/images/scan0.bmp").mask
        if 0.1 < (mask > 0).mean() < 0.9:
            return {
                "seed": seed,
                "mask": inputs.encode_mask(mask),
                "hyper_parameters": json.dumps(checkpoints[-1].get("hyper_parameters")),
                "prefixes": sorted({key.partition(".")[0] for key in checkpoints[-1]["state_dict"]}),
            }
    raise RuntimeError(f"No seed gives {name} a mask that is neither empty nor full.")


def _record_interrupted_run(version):
    """Stop a run after its first checkpoint, and return that with each tensor replaced by its shape."""

    def save_and_stop(trainer, path, save=Trainer.save_checkpoint, **options):
        save(trainer, path, **options)
        raise RuntimeError("interrupted")

    with mock.patch.object(Trainer, "save_checkpoint", save_and_stop):
        _train(*inputs.INTERRUPTED[version])
    checkpoint = torch.load("runs/default/mine/folder/seed0/resume.ckpt")
    return json.dumps(checkpoint, default=lambda tensor: {"tensor_shape": list(tensor.shape)})


def _read_compact_text(path):
    text = path.read_text().replace(f"{Path.cwd()}/", "")
    return json.dumps(json.loads(text)) if path.suffix == ".json" else text


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        script = f"from tests.released.record import record_release; record_release({int(sys.argv[1])})"
        if not inputs.run_released_script(int(sys.argv[1]), Path(directory), script):
            sys.exit("This checkout has no git history.")
