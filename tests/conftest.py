import os

# Two test processes share two cores, and results are compared bit for bit between processes.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

from bus_seg.simulate.phantom import write_lexicon, write_phantoms
from tests.support import TINY, run_cli

# MONAI, one of the oracles, cannot be imported without this decorator, which torch has dropped.
torch.jit.interface = lambda cls: cls


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BUS_SEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["BUS_SEG_KEY_FILE"] = str(tmp_path_factory.mktemp("key") / "patient_key")


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "clinic"
    write_phantoms(root, 48, seed=1)
    return root


@pytest.fixture(scope="session")
def other_scanner(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "other"
    write_phantoms(root, 12, seed=2, scanner="b")
    return root


@pytest.fixture(scope="session")
def lexicon(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "features"
    write_lexicon(root, 24, seed=3)
    return root


@pytest.fixture(scope="session")
def run(private_cache, phantoms, other_scanner, tmp_path_factory):
    """A small U-Net that has learnt the phantoms, and was also scored on the other scanner."""
    out = tmp_path_factory.mktemp("runs")
    data = ["dataset=folder", "dataset.name=clinic", f"dataset.root={phantoms}", f"external=['{other_scanner}']"]
    run_cli("train", *TINY, *data, "trainer.max_epochs=12", "optimizer.lr=0.01", f"out={out}")
    return out / "default/unet/clinic/seed0"
