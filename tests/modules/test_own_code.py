"""The modules in a researcher's own Trainer, with plain batches."""

import pickletools
import zipfile
from functools import partial

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from monai import losses
from pytorch_lightning import Callback, Trainer
from torch.utils.data import DataLoader

from bus_seg import InputError, Predictor, Recipe, create_model, load_dataset, save_run
from bus_seg.data import LesionDataModule
from bus_seg.metrics import HD95, Dice
from bus_seg.modules import Schedule, SegmentationLoss, SemanticModule, YoloModule, YoloNetwork
from bus_seg.modules.losses import LossAdapter
from bus_seg.networks import UNet
from tests.support import get_cli_error, make_box_mask, make_speckle, read_summary, run_cli

MODULES = {
    "semantic": lambda **settings: SemanticModule(UNet(1, width=4), **settings),
    "yolo": lambda **settings: YoloModule(YoloNetwork("yolo11n", pretrained=False), **settings),
}
SHAPE = (45, 70)
MASKS = torch.tensor(
    np.stack(
        [make_box_mask(5, 5, 25 + n, 30, SHAPE, 1) + make_box_mask(50, 20, 66, 40, SHAPE, n % 2) for n in range(4)]
    )
)
IMAGES = torch.tensor(np.stack([make_speckle(n, SHAPE) for n in range(4)]))[:, None] // (1 + 3 * MASKS[:, None])
FORMS = {
    "a dict": {"image": IMAGES, "mask": MASKS.long(), "name": list("abcd")},
    "MONAI's keys": {"image": IMAGES, "label": MASKS[:, None]},
    "floats": (IMAGES / 255, MASKS[:, None].float()),
    "three channels": [IMAGES.repeat(1, 3, 1, 1) / 255, MASKS.bool()],
}


def make_trainer(**options):
    return Trainer(**{"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, **options})


def make_loader(batch):
    return DataLoader([batch], collate_fn=lambda batches: batches[0])


@pytest.mark.parametrize("kind", MODULES)
def test_every_form_of_a_batch_trains_and_scores_alike(kind):
    def train_and_score(batch):
        torch.manual_seed(0)
        module, trainer = MODULES[kind](confidence=0.001), make_trainer(max_epochs=2)
        trainer.fit(module, make_loader(batch), make_loader(batch))
        logged = {name: trainer.callback_metrics[name].item() for name in ("train/loss", "val/loss", "val/dice")}
        assert trainer.validate(module, make_loader(batch))[0]["val/dice"] == logged["val/dice"]
        (predictions,) = trainer.predict(module, make_loader(batch))
        assert Dice()(predictions, MASKS).item() == trainer.test(module, make_loader(batch))[0]["test/dice"]
        assert [p.mask.shape for p in trainer.predict(module, make_loader(IMAGES))[0]] == [SHAPE] * 4
        return logged

    expected = train_and_score((IMAGES, MASKS))
    assert {name: train_and_score(batch) for name, batch in FORMS.items()} == dict.fromkeys(FORMS, expected)


def test_yolo_instances_are_connected_components():
    batch = MODULES["yolo"]().convert_batch((IMAGES[:2], MASKS[:2]), "train")
    assert batch["boxes"].tolist() == [[[5, 5, 25, 30], [0, 0, 0, 0]], [[5, 5, 26, 30], [50, 20, 66, 40]]]
    assert batch["valid"].tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (((IMAGES / 255 - 0.45) / 0.22, MASKS), "do not normalise"),
        ((IMAGES.float(), MASKS), "floats from 0 to 1"),
        ((IMAGES.permute(0, 2, 3, 1), MASKS), "B x 1 x H x W"),
        ((IMAGES, MASKS * 255), "only 0 and 255"),
        ((IMAGES, MASKS * 2), "classes from 1 to 1"),
        ((IMAGES, MASKS * 0.6), "whole numbers"),
        ((IMAGES, torch.stack([1 - MASKS, MASKS], 1)), "not one-hot"),
        ({"img": IMAGES, "mask": MASKS}, "two tensors"),
    ],
)
def test_ambiguous_batch_is_refused(batch, cause):
    with pytest.raises(InputError, match=cause):
        make_trainer(max_epochs=1).fit(MODULES["semantic"](), make_loader(batch))


@pytest.mark.parametrize("metric", [Dice, HD95])
def test_metrics_refuse_a_0_255_mask_unless_255_is_declared_ignored(metric):
    for preds, target in ((MASKS, MASKS * 255), (MASKS * 255, MASKS), (MASKS, MASKS * 0.7)):
        with pytest.raises(InputError, match="A mask holds"):
            metric()(preds, target)
    assert metric(ignore_index=255)(MASKS, MASKS * 255).isnan()


@pytest.mark.parametrize(
    ("loss", "outputs", "target"),
    [
        (losses.DiceCELoss(sigmoid=True), 1, lambda mask: mask[:, None].float()),
        (torch.nn.BCEWithLogitsLoss(), 1, lambda mask: mask[:, None].float()),
        (smp.losses.DiceLoss("binary"), 1, lambda mask: mask),
        (losses.DiceLoss(softmax=True, to_onehot_y=True), 3, lambda mask: mask[:, None]),
        (losses.DiceLoss(softmax=True), 3, lambda mask: torch.nn.functional.one_hot(mask).permute(0, 3, 1, 2)),
        (torch.nn.CrossEntropyLoss(), 3, lambda mask: mask),
        (smp.losses.FocalLoss("multiclass"), 3, lambda mask: mask),
    ],
)
def test_third_party_loss_gets_its_documented_target(loss, outputs, target):
    torch.manual_seed(0)
    logits, mask = torch.randn(2, outputs, 8, 12, requires_grad=True), torch.randint(max(outputs, 2), (2, 8, 12))
    assert LossAdapter(loss, outputs)(logits, mask.byte()).item() == pytest.approx(loss(logits, target(mask)).item())
    mask[:, :3] = 255
    LossAdapter(loss, outputs)(logits, mask.byte()).backward()
    assert logits.grad[..., 3:, :].any()
    assert not logits.grad[..., :3, :].any()


@pytest.mark.parametrize("kind", MODULES)
def test_checkpoint_restores_every_setting_and_holds_no_object(kind, tmp_path):
    optimizer, options = partial(torch.optim.AdamW, lr=0.02, betas=(0.8, 0.9)), {"nominal_batch": 4}
    if kind == "semantic":
        options = {"loss": SegmentationLoss(focal=2), "standardise": True}
    module = MODULES[kind](
        classes=["große Masse"],
        optimizer=optimizer,
        scheduler=Schedule("linear"),
        confidence=0.3,
        ema_decay=0.5,
        **options,
    )
    trainer = make_trainer(max_epochs=2)
    trainer.fit(module, make_loader((IMAGES, MASKS)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    with zipfile.ZipFile(tmp_path / "a.ckpt") as archive:
        steps = pickletools.genops(archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl"))))
        assert {name.split()[0] for op, name, _ in steps if op.name == "GLOBAL"} <= {
            "torch",
            "torch._utils",
            "collections",
        }
    loaded = type(module).load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert loaded.hparams == module.hparams
    assert (loaded.decoder, loaded.scheduler, loaded.classes) == (module.decoder, Schedule("linear"), ("große Masse",))
    assert loaded.optimizer([torch.zeros(1)]).defaults["betas"] == (0.8, 0.9)
    assert all(map(torch.equal, loaded.eval()(IMAGES), module.eval()(IMAGES), strict=True))
    assert not all(map(torch.equal, loaded.ema_network.parameters(), loaded.network.parameters(), strict=True))


def test_checkpoint_requires_unserializable_arguments(tmp_path):
    network, trainer = torch.nn.Conv2d(3, 1, 1), make_trainer(max_epochs=1)
    trainer.fit(SemanticModule(network, loss=losses.DiceCELoss(sigmoid=True)), make_loader((IMAGES, MASKS)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=r"network=\.\.\."):
        SemanticModule.load_from_checkpoint(tmp_path / "a.ckpt")
    loaded = SemanticModule.load_from_checkpoint(tmp_path / "a.ckpt", network=torch.nn.Conv2d(3, 1, 1))
    assert "val/dice" in make_trainer().validate(loaded, make_loader((IMAGES, MASKS)))[0]
    with pytest.raises(InputError, match=r"loss=\.\.\."):
        make_trainer(max_epochs=1).fit(loaded, make_loader((IMAGES, MASKS)))


@pytest.mark.parametrize("own_network", [False, True])
def test_module_saved_as_a_run_predicts_evaluates_and_exports(phantoms, tmp_path, own_network):
    torch.manual_seed(0)
    network = torch.nn.Sequential(UNet(1, width=4)) if own_network else UNet(1, width=4)
    module = SemanticModule(network, optimizer=partial(torch.optim.Adam, lr=0.01), ema_decay=0.5)
    data, trainer = LesionDataModule(load_dataset(phantoms), 32, 4), make_trainer(max_epochs=5)
    trainer.fit(module, data)
    run, trust = save_run(module, tmp_path / "mine", data), ["--trust"] * own_network
    if own_network:
        assert "--trust" in get_cli_error("evaluate", run, phantoms)
    run_cli("export", run, "--out", tmp_path / "export", *trust)
    for name in ("mine", "export"):
        run_cli("evaluate", tmp_path / name, phantoms, "--out", tmp_path / "scores" / name, *trust)
        assert read_summary(tmp_path / "scores" / name)["dice"] == pytest.approx(
            trainer.test(module, data)[0]["test/dice"], abs=0.01
        )
    run_cli("report", tmp_path / "scores/mine", "--out", tmp_path / "report")
    assert Predictor.load(save_run(module, tmp_path / "bare", image_size=32), own_network)(
        make_speckle(0)
    ).mask.shape == (
        60,
        80,
    )


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        (Schedule("linear", 0), [1, 0.75, 0.5, 0.25]),
        (partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.1), [1, 1, 0.1, 0.1]),
    ],
)
def test_schedules_and_clipping_in_mixed_precision(kind, scheduler, factors):
    learning_rates, norms = [], []

    class Recorder(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            norms.append(torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).norm())

        def on_before_optimizer_step(self, trainer, module, optimizer):
            learning_rates.append(optimizer.param_groups[0]["lr"])

    options = {"nominal_batch": 1} if kind == "yolo" else {}
    module = MODULES[kind](optimizer=partial(torch.optim.AdamW, lr=0.001), scheduler=scheduler, **options)
    batches = DataLoader(list(zip(IMAGES, MASKS, strict=True)), 2)
    make_trainer(max_epochs=2, precision="bf16-mixed", gradient_clip_val=0.01, callbacks=[Recorder()]).fit(
        module, batches
    )
    assert learning_rates == pytest.approx([0.001 * factor for factor in factors])
    assert norms == pytest.approx([0.01] * 4, rel=0.01)


def test_create_model_applies_the_recipe(phantoms):
    module = create_model("unet3plus", ["benign", "malignant"], pretrained=False, encoder="test_resnet", lr=0.5)
    assert module.loss == SegmentationLoss(0, 0, 1, 1, 1)
    assert module.optimizer.keywords["lr"] == 0.5
    assert module.eval()(IMAGES)[0].shape == (4, 3, *SHAPE)
    recipe = Recipe.load("yolo11n", pretrained=False, image_size=32, max_epochs=1)
    data, trainer = recipe.data(load_dataset(phantoms)), recipe.trainer(logger=False, enable_checkpointing=False)
    trainer.fit(recipe.module(), data)
    assert (data.augment.mosaic, trainer.current_epoch) == (1, 1)
    with pytest.raises(InputError, match="no setting 'depth'"):
        create_model("unet", depth=3)


@pytest.mark.parametrize(
    ("budget", "epochs", "with_mosaic", "warmup_epochs"),
    [({}, 100, 90, 3), ({"steps": 5000}, 10, 9, 0.3), ({"steps": 5000, "max_epochs": 50}, 50, 40, 3)],
)
def test_yolo_keeps_its_mosaics_and_its_short_warm_up_under_a_budget_in_steps(
    budget, epochs, with_mosaic, warmup_epochs
):
    settings = Recipe.load("yolo11n", **budget).settings
    assert settings.trainer.max_epochs == epochs
    assert epochs - settings.augment["close_mosaic"] == with_mosaic
    assert settings.model.module["warmup_epochs"] == warmup_epochs
