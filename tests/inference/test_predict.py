import shutil

import cv2
import numpy as np
import pydicom
import pytest
from PIL import Image

from bus_seg import Predictor, load_dataset
from bus_seg.core.prediction import Lesion, Prediction
from bus_seg.datasets.groups import join_groups
from bus_seg.inference.measure import measure
from bus_seg.io.overlays import draw_prediction
from tests.support import (
    compute_dice,
    get_cli_error,
    make_box_mask,
    make_dicom,
    make_dicom_region,
    read_csv,
    read_summary,
    run_cli,
    save_dicom,
    save_image,
)


@pytest.fixture(scope="module")
def image(run, phantoms):
    """The test image on which the run scores best."""
    case_id = read_csv(run / "cases.csv").query("split == 'test'").sort_values("dice", ascending=False)["id"].iloc[0]
    return np.array(Image.open(phantoms / "images" / f"{case_id}.png"))


def write_dicom(path, pixels):
    save_dicom(path, pixels)
    return path


def list_outputs(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file())


def test_predicted_masks_give_the_reported_dice(run, phantoms, tmp_path):
    run_cli("predict", run, phantoms, "--out", tmp_path)
    scores = []
    for case_id in read_csv(run / "split.csv").query("split == 'test'")["id"]:
        if (ground_truth := np.array(Image.open(phantoms / f"masks/{case_id}.png"))).any():
            scores.append(compute_dice(ground_truth, Image.open(tmp_path / f"{case_id}_mask.png")))
    assert np.mean(scores) == pytest.approx(read_summary(run)["dice"], abs=1e-4)
    assert np.mean(scores) > 0.5
    assert len(list(tmp_path.glob("*_mask.png"))) == len(list(tmp_path.glob("overlays/*"))) == 48


def test_moved_run_gives_one_mask_for_every_input_type(run, image, tmp_path):
    predictor = Predictor.load(shutil.copytree(run, tmp_path / "moved"))
    inputs = [
        np.dstack([image] * 3),
        image / 255,
        Image.fromarray(image).convert("P"),
        save_image(tmp_path / "a.png", image, "RGBA"),
        str(save_image(tmp_path / "b.tif", image.astype(np.uint16) << 4)),
    ]
    expected = predictor(image)
    assert expected.lesions
    assert [np.count_nonzero(predictor(value).mask != expected.mask) for value in inputs] == [0] * len(inputs)


def test_unreadable_file_and_equal_stems_lose_no_result(run, image, tmp_path):
    save_image(tmp_path / "in/a/benign (1).png", image)
    save_image(tmp_path / "in/b/benign (1).png", image[:100])
    (tmp_path / "in/broken.png").write_bytes(b"not an image")
    assert "broken.png" in get_cli_error("predict", run, tmp_path / "in", "--out", tmp_path / "out")
    heights = {path.name: Image.open(path).height for path in (tmp_path / "out").glob("*.png")}
    assert heights == {"a_benign (1)_mask.png": len(image), "b_benign (1)_mask.png": 100}
    assert set(read_csv(tmp_path / "out/lesions.csv")["unit"]) == {"px"}


def test_each_call_adds_its_rows_to_the_table(run, image, tmp_path):
    for name in ("007", "=b", "007"):
        run_cli("predict", run, save_image(tmp_path / f"{name}.png", image), "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/lesions.csv").query("lesion == 1")["id"].tolist() == ["'=b", "007"]


def test_earlier_result_is_replaced_but_annotation_is_not(run, image, tmp_path):
    save_image(tmp_path / "new.png", image)
    for _ in range(2):
        run_cli("predict", run, tmp_path, "--out", tmp_path)
    save_image(tmp_path / "old.png", image)
    annotation = save_image(tmp_path / "old_mask.png", make_box_mask(shape=image.shape)).read_bytes()
    assert "would be replaced" in get_cli_error("predict", run, tmp_path, "--out", tmp_path)
    assert (tmp_path / "old_mask.png").read_bytes() == annotation


def test_cine_loop_gives_millimetres_per_frame_and_no_patient_details(run, image, tmp_path):
    loop = make_dicom(np.stack([image, image]))
    loop.PatientID = "Secret42"
    loop.SequenceOfUltrasoundRegions = pydicom.Sequence([make_dicom_region(0.01, 0.02, top=5)])
    loop.save_as(tmp_path / "IM1", enforce_file_format=True)
    run_cli("predict", run, tmp_path / "IM1", "--out", tmp_path / "out")
    rows = read_csv(tmp_path / "out/lesions.csv")
    assert set(rows["frame"]) == {0, 1}
    assert rows["width_mm"].tolist() == pytest.approx((rows["x1"] - rows["x0"]) * 0.1)
    assert rows["depth_mm"].tolist() == pytest.approx((rows["y0"] - 5) * 0.2)
    assert not any(b"secret" in path.read_bytes().lower() for path in (tmp_path / "out").rglob("*.*"))
    run_cli("predict", run, tmp_path / "IM1", "--out", tmp_path / "out", "--spacing", "0,2x0,1")
    assert read_csv(tmp_path / "out/lesions.csv")["width_mm"].tolist() == pytest.approx(2 * rows["width_mm"])


@pytest.mark.parametrize(
    ("format", "frame_counts"),
    [("png", (4, 2)), ("png", (3, 1)), ("png", (1, 2)), ("coco", (3, 2)), ("labelme", (3, 2))],
)
def test_replaced_clip_leaves_the_outputs_of_a_first_call(run, image, tmp_path, format, frame_counts):
    """A count of 1 is a single-frame image. Another input, which is predicted once, keeps its results."""
    other = save_image(tmp_path / "other.png", image)
    for directory, counts in (("reused", frame_counts), ("fresh", frame_counts[1:])):
        run_cli("predict", run, other, "--out", tmp_path / directory, "--format", format)
        for count in counts:
            clip = write_dicom(tmp_path / "clip.dcm", np.stack([image] * count) if count > 1 else image)
            run_cli("predict", run, clip, "--out", tmp_path / directory, "--format", format)
    assert list_outputs(tmp_path / "reused") == list_outputs(tmp_path / "fresh")
    assert len(list(tmp_path.glob("reused/overlays/*"))) == 1 + frame_counts[1]
    for table in ("images.csv", "lesions.csv", "bus_seg_manifest.csv"):
        assert (tmp_path / "reused" / table).read_text() == (tmp_path / "fresh" / table).read_text()
    if format == "coco":
        assert (tmp_path / "reused/annotations.json").read_text().count("file_name") == 3


def test_edited_annotation_of_a_stale_frame_is_kept_with_its_image(run, image, tmp_path):
    clip, output = write_dicom(tmp_path / "clip.dcm", np.stack([image] * 4)), tmp_path / "out"
    run_cli("predict", run, clip, "--out", output, "--format", "labelme")
    (output / "clip_frame0003.json").write_text((output / "clip_frame0003.json").read_text() + "\n")
    run_cli("predict", run, write_dicom(clip, np.stack([image] * 2)), "--out", output)
    assert sorted(path.name for path in output.glob("clip_frame000[23]*")) == [
        "clip_frame0003.json",
        "clip_frame0003.png",
    ]


def test_image_named_like_a_frame_never_replaces_that_frame(run, image, tmp_path):
    run_cli("predict", run, write_dicom(tmp_path / "clip.dcm", np.stack([image] * 2)), "--out", tmp_path / "out")
    still = save_image(tmp_path / "clip_frame0001.png", image[:100])
    assert "belongs to another file" in get_cli_error("predict", run, still, "--out", tmp_path / "out")
    assert Image.open(tmp_path / "out/clip_frame0001_mask.png").height == len(image)


def test_manifest_gives_the_spacing_of_a_clip(run, image, tmp_path):
    """The directory's name is irrelevant, although messages about spacing contain the same word."""
    directory = write_dicom(tmp_path / "spacing study/loop.dcm", np.stack([image] * 2)).parent
    (directory / "manifest.csv").write_text("image,spacing\nloop.dcm,0.25\nremoved.png,0.1\n")
    run_cli("predict", run, directory, "--out", tmp_path / "out")
    rows = read_csv(tmp_path / "out/lesions.csv")
    assert set(rows["frame"]) == {0, 1}
    assert rows["width_mm"].tolist() == pytest.approx((rows["x1"] - rows["x0"]) * 0.25)
    (directory / "manifest.csv").write_text("image,spacing\nloop.dcm,250\n")
    assert "250" in get_cli_error("predict", run, directory, "--out", tmp_path / "out")
    run_cli("predict", run, directory, "--out", tmp_path / "out", "--spacing", 0.5)
    assert read_csv(tmp_path / "out/lesions.csv")["width_mm"].tolist() == pytest.approx(2 * rows["width_mm"])


@pytest.mark.parametrize("format", ["png", "coco", "labelme", "nifti", "nrrd", "dicom-seg"])
def test_output_loads_as_a_dataset_with_groups_spacing_and_labels(run, image, tmp_path, format):
    rows = [("a", "P7", "benign", 0.1), ("b", "P8", "malignant", 0.2), ("c", "P7", "benign", 0.3)]
    for shift, (name, *_) in enumerate(rows):
        save_image(tmp_path / f"in/{name}.png", image[shift:])
    lines = ["image,patient,label,spacing", *(f"{name}.png,{','.join(map(str, cells))}" for name, *cells in rows)]
    (tmp_path / "in/manifest.csv").write_text("\n".join(lines))
    run_cli("predict", run, tmp_path / "in", "--out", tmp_path / "out", "--format", format)
    cases = load_dataset(tmp_path / "out", accept_predictions=True).cases
    assert [(case.id, case.label) for case in cases] == [(name, label) for name, _, label, _ in rows]
    assert [case.spacing for case in cases] == [(0.1, 0.1), (0.2, 0.2), (0.3, 0.3)]
    assert join_groups(cases).names == ["out/a", "out/b", "out/a"]


@pytest.mark.parametrize(("angle", "is_taller"), [(0, False), (30, False), (60, True), (90, True)])
def test_measure_ellipse_of_20_by_8_mm_with_anisotropic_pixels(angle, is_taller):
    y, x = (np.indices((600, 300)) - np.array([300, 150])[:, None, None]) * np.array([0.05, 0.1])[:, None, None]
    (cos, sin, _), _ = cv2.getRotationMatrix2D((0, 0), angle, 1)
    mask = ((x * cos + y * sin) / 10) ** 2 + ((y * cos - x * sin) / 4) ** 2 <= 1
    sizes = measure(Prediction.from_labels(mask.astype(np.uint8)).lesions[0], (0.05, 0.1))
    assert (sizes["longest_mm"], sizes["perpendicular_mm"]) == pytest.approx((20, 8), abs=0.12)
    assert sizes["area_mm2"] == pytest.approx(np.pi * 40, rel=0.005)
    assert sizes["taller_than_wide"] is is_taller


def test_overlay_draws_kept_contour_solid_and_rejected_contour_dashed():
    candidate = Lesion((100, 100, 300, 200), np.ones((100, 200), bool), 1, 0.5)
    drawn_fractions = {}
    for threshold in (0.4, 0.6):
        prediction = Prediction.from_candidates((400, 400), [candidate], threshold)
        lower_edge = draw_prediction(np.zeros((400, 400), np.uint8), prediction, ["lesion"], threshold)[199, 100:300]
        drawn_fractions[threshold] = (lower_edge.max(axis=1) > 127).mean()
    assert drawn_fractions[0.4] == 1
    assert 0.3 < drawn_fractions[0.6] < 0.7
