"""Commands, data and weights that the released code and today's code both receive. It imports no bus_seg."""

import base64
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).parents[2]
COMMITS = {1: "3208652", 2: "df2b5df"}
DATA = ["dataset=folder", "dataset.root=data"]
SMALL = ["model.pretrained=false", "image_size=64", "trainer.max_epochs=1"]
UNET = ["model=unet", "model.encoder=null", "+model.network.width=4", *SMALL, "model.standardise=true"]
YOLO = ["model=yolo11n", *SMALL]
ACCURATE = ["model=accurate", *SMALL, "model.encoder=test_vit"]
# Finished runs by format version and model. `accurate` of version 1 is another network, which no command trains now.
FINISHED = {
    1: {"unet": UNET, "yolo11n": YOLO, "accurate": [*ACCURATE, "model.network.encoder={blocks:3,frozen:0}"]},
    2: {
        "unet": UNET,
        "yolo11n": YOLO,
        "accurate": [*ACCURATE, "model.second_encoder=test_resnet"],
        "fast": ["model=fast", *SMALL, "model.encoder=test_resnet"],
    },
}
# Commands of version 2 of which only job.json is kept.
REQUESTED = {
    "models": ["model=accurate_large,unet3plus,fcn32s,segnet,pspnet,deeplabv3plus,yolov5n,yolo26n", "steps=15"],
    "lexicon": ["experiment=unet3plus_lexicon", "model=unet3plus"],
    "options": ["model=fast", "augment=slices", "scheduler=plateau", "callbacks=early_stopping", "split=kfold"],
    "fine_tuned": ["init=runs/default/unet/folder/seed0", "dataset.root=hospital"],
}
USER_MODEL = ["--config-dir", "user", "model=mine", "model.ema_decay=0.9", "image_size=32", "trainer.max_epochs=2"]
LIBRARY_NETWORK = "++model.network={_target_:torch.nn.Conv2d,in_channels:3,out_channels:1,kernel_size:1}"
# Version 1 recorded no digest of user code, so no later command can be shown to repeat a run of that code.
INTERRUPTED = {1: [*USER_MODEL, LIBRARY_NETWORK], 2: USER_MODEL}
USER_NETWORK = "import torch\n\n\ndef build():\n    return torch.nn.Conv2d(3, 1, 1)  # version 1\n"


def write_inputs(root):
    """Write two datasets and a user's model. BMP files have the same bytes in every version of Pillow."""
    for name, seed in (("data", 0), ("hospital", 1)):
        generator = np.random.RandomState(seed)
        for index in range(8):
            image, mask = generator.randint(100, 200, (48, 64)).astype(np.uint8), np.zeros((48, 64), np.uint8)
            mask[10 + index : 30, 12 : 36 + index] = 255
            image[mask > 0] //= 4
            for kind, pixels in (("images", image), ("masks", mask)):
                (root / name / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / name / kind / f"scan{index}.bmp")
    (root / "user/model").mkdir(parents=True)
    (root / "user/model/mine.yaml").write_text(
        "defaults: [base/semantic, _self_]\nname: mine\nnetwork: {_target_: released_net.build}"
    )
    (root / "released_net.py").write_text(USER_NETWORK)


def generate_weights(state, seed):
    """Return a state dict like `state`. Values depend on each tensor's key, so that a renamed key changes them."""
    weights = {}
    for key, tensor in state.items():
        noise = np.random.RandomState([seed, zlib.crc32(key.encode())]).standard_normal(tuple(tensor.shape))
        if ".dfl." in key:  # YOLO's box bins are constants
            weights[key] = tensor.clone()
        elif not tensor.is_floating_point():
            weights[key] = torch.zeros(tensor.shape, dtype=tensor.dtype)
        elif tensor.ndim > 1:
            weights[key] = torch.tensor(noise * (2 / tensor[0].numel()) ** 0.5, dtype=torch.float32)
        else:
            weights[key] = torch.tensor(key.endswith(("weight", "var")) + 0.05 * noise, dtype=torch.float32)
    return weights


def encode_mask(mask):
    return base64.b64encode(np.packbits(mask > 0)).decode()


def decode_mask(text):
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)).reshape(48, 64) > 0


def run_released_script(version, directory, script):
    """Run `script` in `directory` with the code of a release. Return False if git does not have its commit."""
    archive = subprocess.run(
        ["git", "archive", COMMITS[version], "bus_seg", "conf", "docs"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        return False
    (code := directory / ".code").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=code, check=True)
    (code / "conf").rename(code / "bus_seg/conf")
    # argparse of Python 3.14 rejects one of Hydra's help texts, and version 1 predates it.
    prelude = "import argparse; argparse.ArgumentParser._check_help = lambda *_: None\n"
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [code, ROOT])), "BUS_SEG_CACHE": str(code / "cache")}
    subprocess.run([sys.executable, "-c", prelude + script], cwd=directory, check=True, env=os.environ | variables)
    return True
