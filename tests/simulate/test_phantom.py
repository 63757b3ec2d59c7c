import csv
from collections import Counter, defaultdict

import cv2
import numpy as np
import pytest
from PIL import Image

from bus_seg.core.errors import InputError
from bus_seg.simulate.phantom import write_lexicon, write_phantoms
from bus_seg.simulate.phantom.anatomy import Tissue
from bus_seg.simulate.phantom.scanner import Scanner


def read_cases(directory):
    with (directory / "manifest.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [row | {key: np.array(Image.open(directory / row[key])) for key in ("image", "mask")} for row in rows]


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("phantoms")
    write_phantoms(directory, cases=70)
    return read_cases(directory)


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lexicon")
    write_lexicon(directory, cases=70)
    return read_cases(directory)


def select_single_lesion_cases(cases, label):
    return [case for case in cases if case["label"] == label and cv2.connectedComponents(case["mask"])[0] == 2]


def dilate_mask(mask, pixels):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * pixels + 1,) * 2, np.uint8)) > 0


def test_layout(tmp_path):
    out = tmp_path / "März (1)"
    write_phantoms(out, cases=3)
    header, first, *rest = (out / "manifest.csv").read_text().splitlines()
    assert header == "image,mask,patient,label,spacing,scanner,simulated"
    with Image.open(out / "images/a0-0000_0.png") as image:
        assert image.mode == "L"
        assert first == f"images/a0-0000_0.png,masks/a0-0000_0.png,a0-0000,benign,{round(38 / image.width, 4)},a,yes"
    assert len(rest) == 2
    assert len(list(out.rglob("*.png"))) == 6


def test_masks_agree_with_labels(phantoms):
    for case in phantoms:
        assert case["image"].shape == case["mask"].shape
        assert 160 <= min(case["image"].shape) < max(case["image"].shape) <= 280
        assert np.unique(case["mask"]).tolist() == ([0] if case["label"] == "normal" else [0, 255])
    assert 0.1 < np.mean([case["label"] == "normal" for case in phantoms]) < 0.3
    assert {cv2.connectedComponents(case["mask"])[0] - 1 for case in phantoms} == {0, 1, 2}


def test_a_patient_has_one_label_and_distinct_views(phantoms):
    patients = defaultdict(list)
    for case in phantoms:
        patients[case["patient"]].append(case)
    assert {len(views) for views in patients.values()} == {1, 2, 3}
    for first, *others in patients.values():
        for other in others:
            assert other["label"] == first["label"]
            small = [cv2.resize(case["image"], (64, 64), interpolation=cv2.INTER_AREA) for case in (first, other)]
            detail = [(image - cv2.blur(image.astype(float), (7, 7))).ravel() for image in small]
            assert np.corrcoef(detail)[0, 1] < 0.4


def test_fewer_cases_are_a_prefix_of_more(phantoms, tmp_path):
    write_phantoms(tmp_path, cases=5)
    for short, long in zip(read_cases(tmp_path), phantoms[:5], strict=True):
        np.testing.assert_equal(short, long)


@pytest.mark.parametrize("change", [{"seed": 1}, {"scanner": "b"}])
def test_seeds_and_scanners_have_disjoint_patients(phantoms, tmp_path, change):
    write_phantoms(tmp_path, cases=3, **change)
    cases = read_cases(tmp_path)
    assert not {case["patient"] for case in cases} & {case["patient"] for case in phantoms}
    assert not np.array_equal(cases[0]["image"], phantoms[0]["image"])


def test_scanner_b_is_smoother_and_upright(phantoms, tmp_path):
    write_phantoms(tmp_path, cases=5, scanner="b")
    for a, b in zip(phantoms, read_cases(tmp_path), strict=False):
        grain_a, grain_b = (np.abs(np.diff(case["image"].astype(int), axis=0)).mean() for case in (a, b))
        assert grain_b < 0.7 * grain_a
        assert b["image"].shape[0] > b["image"].shape[1]


def test_speckle_is_rayleigh():
    scanner = Scanner((1, 2), (1, 2), 38, beam=(1.2, 1.0), smoothing=0.01, white_db=20, range_db=60, fade_db=0)
    image = scanner.scan(np.random.default_rng(0), Tissue(*np.zeros((2, 400, 400), np.float32)))
    envelope = 10 ** ((image[:120] / 255) ** (1 / 1.6) * 60 / 20)
    assert envelope.mean() / envelope.std() == pytest.approx(1.91, abs=0.08)


def test_lesions_are_hypoechoic_and_large(phantoms):
    for case in select_single_lesion_cases(phantoms, "benign") + select_single_lesion_cases(phantoms, "malignant"):
        inside = case["mask"] > 0
        assert case["image"][inside].mean() < 0.5 * case["image"][dilate_mask(inside, 8) & ~inside].mean()
        assert 0.15 < inside.any(axis=0).mean() < 0.55


def test_benign_is_smooth_and_enhances_while_malignant_is_ragged_and_shadows(phantoms):
    def describe(case):
        x, y, width, height = cv2.boundingRect(case["mask"])
        contour = cv2.findContours(case["mask"], cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0][0]
        behind = case["image"][y + height :]
        posterior = behind[:, x + width // 3 : x + 2 * width // 3].mean() / behind.mean()
        return cv2.contourArea(contour) / cv2.contourArea(cv2.convexHull(contour)), height / width, posterior

    benign, malignant = (
        np.median([describe(case) for case in select_single_lesion_cases(phantoms, label)], axis=0)
        for label in ("benign", "malignant")
    )
    assert benign[0] > 0.95 and benign[1] < 0.75 and benign[2] > 1.1
    assert malignant[0] < 0.9 and malignant[1] > 0.8 and malignant[2] < 0.8


@pytest.mark.parametrize(
    ("arguments", "message"), [({"scanner": "c"}, "a, b"), ({"cases": 0}, "0 cases"), ({"seed": -1}, "-1")]
)
def test_invalid_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        write_phantoms(tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_lexicon_names_its_classes(tmp_path):
    write_lexicon(tmp_path, cases=1)
    assert (tmp_path / "classes.csv").read_text() == (
        "value,name\n1,hypoechoic mass\n2,shadowing\n3,angular margin\n4,microlobulation\n"
        "5,taller-than-wide\n6,duct extension\n7,calcification\n"
    )


def test_every_lexicon_class_is_common(lexicon):
    counts = Counter(value for case in lexicon for value in np.unique(case["mask"]).tolist())
    assert set(counts) == set(range(8))
    assert min(counts.values()) >= 0.12 * len(lexicon)
    assert all(case["mask"].any() == (case["label"] != "normal") for case in lexicon)


@pytest.mark.parametrize("value", range(1, 8))
def test_every_lexicon_class_is_visible(lexicon, value):
    for case in lexicon:
        region = case["mask"] == value
        if region.any():
            around = dilate_mask(region, 8) & ~region & ((case["mask"] == 0) | (value == 7))
            contrast = case["image"][region].mean() / case["image"][around].mean()
            assert contrast > 2 if value == 7 else contrast < 0.6


def test_taller_than_wide_label_matches_aspect_ratio(lexicon):
    for case in lexicon:
        for value in {1, 5} & set(np.unique(case["mask"])):
            _, _, width, height = cv2.boundingRect((case["mask"] == value).astype(np.uint8))
            assert (height > width) == (value == 5)
