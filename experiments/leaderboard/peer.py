"""Trains another tool on the default BUSI split through `convert`, and scores its masks through `score`."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

from bus_seg.datasets.convert import convert
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.sources import load_named_dataset
from bus_seg.datasets.subsets import TEST, TRAIN, VAL
from bus_seg.inference.score import score
from bus_seg.io.tables import read_table, write_table

PEERS = Path(__file__).parents[1] / "peers"
NAMES = {"nnunet": "nnU-Net 2D", "ultralytics": "Ultralytics yolo11n"}


def main(tool: str, data_dir: Path, out: Path, minutes: float, nnunet: str) -> None:
    """Train `tool` for `minutes`, and score it on the three datasets. `nnunet` is nnU-Net's Python."""
    work = out / "leaderboard_work" / tool
    if (work / "best.json").exists():
        return
    shutil.rmtree(work, ignore_errors=True)  # a timed training cannot resume
    datasets = {name: load_named_dataset(name, data_dir) for name in ("busi", "breast", "uclm")}
    converted = work / "raw/Dataset001_BUSI"
    convert(datasets["busi"].root, tool, converted)
    split = read_table(converted / "split.csv", ["id", "split"])
    training_ids = {row["id"] for row in split if row["split"] == TRAIN}
    for name, dataset in datasets.items():
        (images := work / "images" / name).mkdir(parents=True)
        for sample in read_samples(dataset):
            if name != "busi" or sample.case.id not in training_ids:
                Image.fromarray(sample.image()).save(images / f"{sample.case.id}.png", compress_level=1)

    programs = {
        "nnunet": [nnunet, PEERS / "nnunet.py"],
        "ultralytics": [sys.executable, PEERS / "yolo.py", "--size=256", "--batch=8", "--seed=0"],
    }
    subprocess.run([*programs[tool], converted, f"--minutes={minutes}", f"--images={work / 'images'}"], check=True)

    for name, dataset in datasets.items():
        split_file = converted / "split.csv" if name == "busi" else None
        score(
            dataset.root, converted / "masks" / name, out / "leaderboard" / tool / name, split_file, NAMES[tool], "busi"
        )
    write_table(work / "val.csv", [{"id": row["id"], "split": TEST if row["split"] == VAL else TRAIN} for row in split])
    validation = score(datasets["busi"].root, converted / "masks/busi", work / "val", work / "val.csv")
    seconds = json.loads((converted / "seconds_to_best.json").read_text())
    (work / "best.json").write_text(json.dumps({"name": NAMES[tool], "dice": validation["dice"], "seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=NAMES)
    for argument in ("data_dir", "out"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--nnunet", default=sys.executable, help="the Python of an environment with nnunetv2")
    main(**vars(parser.parse_args()))
