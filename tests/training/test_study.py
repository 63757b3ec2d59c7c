"""Studies on trained models: fine-tuning, distillation, ensembles, uncertainty and diagnosis."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from bus_seg import Predictor
from bus_seg.core.geometry import Geometry
from bus_seg.data.effects import imitate_scanner
from bus_seg.decoding.decoder import Decoder
from bus_seg.inference.card import ModelCard
from bus_seg.inference.ensemble import decode_ensemble
from bus_seg.simulate.phantom import write_phantoms
from tests.support import get_cli_error, make_box_mask, make_speckle, read_csv, read_summary, run_cli, save_image

FAST = ["model=fast", "model.encoder=test_resnet", "model.pretrained=false", "image_size=64", "optimizer.lr=0.01"]


def select_dataset(root):
    return ["dataset=folder", f"dataset.root={root}", f"dataset.name={root.name}"]


@pytest.fixture(scope="module")
def seeds(phantoms, other_scanner, tmp_path_factory):
    """Two seeds of a small `fast`."""
    out = tmp_path_factory.mktemp("seeds")
    run_cli(
        "train", *FAST, *select_dataset(phantoms), f"external=[{other_scanner}]", "steps=80", "seed=0,1", f"out={out}"
    )
    return out / "default/fast/clinic"


@pytest.fixture(scope="module")
def hospital(run, phantoms, tmp_path_factory):
    """Partly annotated, and with copies of six images that `run` was trained on."""
    root = tmp_path_factory.mktemp("data") / "hospital"
    write_phantoms(root, 24, seed=7, scanner="b")
    (root / "manifest.csv").unlink()
    for mask in sorted(root.glob("masks/*"))[:4]:
        mask.unlink()
    for name in read_csv(run / "split.csv").query("split == 'train'")["id"][:6]:
        for kind in ("images", "masks"):
            shutil.copy(phantoms / kind / f"{name}.png", root / kind / f"copy of {name}.png")
    return root


def test_fine_tuning_starts_from_the_base_model_and_is_compared_with_it_on_held_out_cases(run, hospital, tmp_path):
    run_cli(
        "train",
        f"init={run}",
        *select_dataset(hospital),
        "steps=10",
        "split=kfold",
        "split.folds=2",
        "fold=0,1",
        f"out={tmp_path}",
    )
    folds = sorted(tmp_path.glob("default/unet/hospital/seed*"))
    tested = [name for fold in folds for name in read_csv(fold / "cases.csv")["id"]]
    assert len(tested) == len(set(tested)) == 20
    assert not any(name.startswith("copy") for name in tested)
    assert read_summary(folds[0])["datasets"]["hospital"]["n_not_outlined"] == 4
    fine_tuned, base = (load_file(directory / "weights.safetensors") for directory in (folds[0], run))
    assert 0 < (fine_tuned["head.weight"] - base["head.weight"]).abs().max() < 0.01
    assert all(torch.allclose(fine_tuned[name], base[name]) for name in fine_tuned if "running_" in name)
    run_cli("report", tmp_path, "--out", tmp_path / "report", "--no-images")
    (pair,) = read_csv(tmp_path / "report/tables/comparisons.csv").to_dict("records")
    assert {pair["Model A"], pair["Model B"]} == {"unet", "unet from clinic, unchanged"}
    assert pair["Images"] == sum(read_summary(fold)["n_lesion"] for fold in folds)


def test_evaluation_of_a_fine_tuned_model_excludes_the_base_training_data(run, phantoms, other_scanner, tmp_path):
    run_cli("train", f"init={run}", *select_dataset(other_scanner), "steps=2", f"out={tmp_path}")
    run_cli("evaluate", tmp_path / "default/unet/other", phantoms, "--out", tmp_path / "scores")
    held_out = set(read_csv(run / "split.csv").query("split == 'test'")["id"])
    assert set(read_csv(tmp_path / "scores/cases.csv")["id"]) == held_out


@pytest.mark.parametrize(
    ("settings", "validated"),
    [
        ("steps=4", [4]),
        ("trainer.max_epochs=2", [2]),
        ("steps=100000 +trainer.max_time={seconds:1}", [1]),
        ("steps=2 scheduler=plateau", [1, 2]),
        ("steps=2 callbacks=early_stopping", [1, 2]),
    ],
)
def test_fine_tuning_validates_only_the_last_epoch_unless_the_score_is_monitored(
    run, other_scanner, tmp_path, settings, validated
):
    run_cli("train", f"init={run}", *select_dataset(other_scanner), *settings.split(), f"out={tmp_path}")
    history = read_csv(tmp_path / "default/unet/other/seed0/history.csv")
    assert history.dropna(subset="val_dice")["epoch"].tolist() == validated


def test_init_rejects_another_model(run, hospital, tmp_path):
    assert "Omit `model`" in get_cli_error(
        "train", f"init={run}", "model=fast", *select_dataset(hospital), f"out={tmp_path}"
    )


def test_teacher_changes_the_loss_and_must_have_the_same_split(run, phantoms, tmp_path):
    command = ["train", *FAST, *select_dataset(phantoms), "steps=1", f"out={tmp_path}"]
    assert "another split" in get_cli_error(*command, f"teacher={run}", "seed=0,1")
    assert not any(tmp_path.iterdir())
    run_cli(*command, f"teacher={run}", "name=distilled")
    run_cli(*command, "name=plain")
    distilled, plain = (read_csv(tmp_path / name / "fast/clinic/seed0/history.csv") for name in ("distilled", "plain"))
    assert distilled["train_loss"][0] > plain["train_loss"][0] + 0.05
    assert read_summary(tmp_path / "distilled/fast/clinic/seed0")["teacher"] == "unet"


def test_ensemble_and_its_export_average_the_member_probabilities(seeds, other_scanner, tmp_path):
    image = min(other_scanner.glob("images/*"))
    maps = [Predictor.load(seeds / name)(image).probability for name in ("seed0", "seed1")]
    assert np.abs(np.subtract(*maps)).max() > 0.1
    assert Predictor.load(seeds)(image).probability == pytest.approx(np.mean(maps, axis=0), abs=1e-5)
    run_cli("export", seeds, "--out", tmp_path, "--float32")
    assert Predictor.load(tmp_path)(image).probability == pytest.approx(np.mean(maps, axis=0), abs=5e-3)


def test_ensemble_evaluation_excludes_the_training_data_of_every_member(seeds, phantoms, tmp_path):
    first, second = (set(read_csv(path).query("split == 'test'")["id"]) for path in seeds.glob("*/split.csv"))
    shutil.copytree(phantoms, tmp_path / "data")
    write_phantoms(tmp_path / "new", 2, seed=9)
    run_cli("evaluate", seeds, tmp_path / "data", tmp_path / "new", "--out", tmp_path / "out", "--different-patients")
    assert set(read_csv(tmp_path / "out/cases.csv").query("dataset == 'data'")["id"]) == first & second != first


def test_directory_of_different_recipes_is_rejected_as_an_ensemble(seeds, run, tmp_path):
    shutil.copytree(run, tmp_path / "a")
    shutil.copytree(seeds / "seed0", tmp_path / "b")
    assert "different recipes" in get_cli_error("predict", tmp_path, "a.png", "--out", tmp_path / "out")


def test_default_threshold_is_a_low_quantile_of_the_scores_under_scanner_effects(seeds, phantoms):
    summary, predictor = read_summary(seeds / "seed0"), Predictor.load(seeds / "seed0")
    scores, generator = [], np.random.default_rng(1)  # other effects than those that selected the threshold
    for name in read_csv(seeds / "seed0/split.csv").query("split == 'val'")["id"]:
        if np.any(Image.open(phantoms / f"masks/{name}.png")):
            image, geometry = predictor.card.preprocess(np.array(Image.open(phantoms / f"images/{name}.png")))
            copies = imitate_scanner(torch.tensor(image).expand(40, 1, -1, -1), generator)[:, 0].numpy()
            scores += [predictor.predict_preprocessed(copy, geometry).confidence for copy in copies]
    lower, upper = np.minimum(np.quantile(scores, [0, 0.12]), 0.65)  # missed_target is 0.03, and 0.65 the limit
    assert 0.05 < lower <= summary["confidence"] <= upper
    assert summary["threshold_rule"] == "validation lesions"


def test_empty_prediction_has_a_row_and_a_confidence(seeds, other_scanner, tmp_path, capfd):
    for confidence in (0, 1):
        run_cli(
            "predict", seeds / "seed0", other_scanner, "--confidence", confidence, "--out", tmp_path / str(confidence)
        )
    assert "12 images, 12 without a detection (score threshold 1.000)" in capfd.readouterr().err
    lenient, strict = (read_csv(tmp_path / name / "images.csv") for name in "01")
    assert lenient["found"].all()
    assert not strict["found"].any()
    assert strict["confidence"].equals(lenient["confidence"])
    assert set(lenient["use"]) == {"research only"}
    assert set(read_csv(tmp_path / "0/lesions.csv")["unit"]) == {"mm"}  # from the dataset's manifest


def test_report_diagnosis_and_uncertainty_match_scikit_learn_and_scipy(seeds, tmp_path):
    run_cli("report", seeds / "seed0", "--out", tmp_path, "--no-images")
    cases = read_csv(seeds / "seed0/cases.csv").query("dataset == 'other' and true_lesions > 0")
    diagnosis, uncertainty = (read_csv(tmp_path / f"tables/{name}.csv").iloc[-1] for name in ("diagnosis", "doubt"))
    assert diagnosis["AUROC"] == pytest.approx(roc_auc_score(cases["label"] == "malignant", cases["malignancy"]))
    assert diagnosis["Benign"] + diagnosis["Malignant"] == len(cases)
    assert uncertainty["Spearman"] == pytest.approx(-spearmanr(cases["doubt"], cases["dice"]).statistic)
    assert {"roc", "calibration", "review"} <= {path.stem for path in tmp_path.glob("figures/*.pdf")}


def test_malignancy_is_missing_without_both_labels(tmp_path):
    for n in range(6):
        save_image(tmp_path / f"data/benign/{n}.png", make_speckle(n))
        save_image(tmp_path / f"data/benign/{n}_mask.png", make_box_mask())
    run_cli("train", *FAST, *select_dataset(tmp_path / "data"), "steps=1", f"out={tmp_path / 'runs'}")
    assert np.isnan(Predictor.load(tmp_path / "runs")(make_speckle(0)).malignancy)


def test_decoder_assigns_one_class_per_component():
    benign, malignant = 0.9 * make_box_mask(20, 10, 30, 30, value=1), 0.9 * make_box_mask(30, 10, 50, 30, value=1)
    decoder, geometry = Decoder("semantic", 0, malignant_class=2), Geometry.create_identity(60, 80)
    prediction = decoder([np.float32([1 - benign - malignant, benign, malignant])], geometry)
    assert np.array_equal(prediction.mask, make_box_mask(value=2))
    assert (len(prediction.lesions), prediction.malignancy) == (1, pytest.approx(2 / 3))


def test_empty_prediction_has_zero_malignancy():
    probabilities = np.zeros((3, 60, 80), np.float32)
    probabilities[0] = 1
    assert Decoder("semantic", 0, malignant_class=2)([probabilities], Geometry.create_identity(60, 80)).malignancy == 0


def test_ensemble_merges_instances_by_vote():
    def make_outputs(*lesions):
        """Each lesion is a box's centre x, with a score. Every mask fills its box."""
        anchors = np.float32([[x, 32, 16, 16, score, 1] for x, score in lesions]).T
        return anchors, np.ones((1, 16, 16), np.float32)

    card = ModelCard(("lesion",), None, Decoder("instance", 0.25), {}, {})
    members = [make_outputs((16, 0.9), (48, 0.6)), make_outputs((16, 0.6)), make_outputs((16, 0.3))]
    (lesion,) = decode_ensemble(card, members, Geometry.create_identity(64, 64), False).lesions
    assert (lesion.box, lesion.score) == ((8, 24, 24, 40), pytest.approx(0.6))
