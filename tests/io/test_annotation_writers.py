"""What `convert` and `predict` write is read by each format's own library, and comes back as a dataset."""

import json

import cv2
import highdicom
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from bus_seg import Predictor
from bus_seg.core.prediction import Prediction
from bus_seg.datasets import load_dataset
from bus_seg.io.annotations.writers import AnnotatedImage, build_coco_file, encode_annotation
from bus_seg.storage.outputs import OutputDirectory
from tests.support import (
    compute_dice,
    load_ground_truth_masks,
    make_box_mask,
    make_speckle,
    read_csv,
    run_cli,
    save_dicom,
    save_image,
    write_pairs,
)

SHAPE = (150, 230)


def read_with_pycocotools(directory, name):
    coco = COCO(directory / "annotations.json")
    (image,) = (image for image in coco.imgs.values() if name in image["file_name"])
    assert Image.open(directory / image["file_name"]).size == (image["width"], image["height"])
    return sum(coco.annToMask(shape) for shape in coco.imgToAnns[image["id"]])


def read_as_labelme_does(directory, name):
    """LabelMe draws its masks with this call of Pillow's. Its own package needs Qt."""
    content = json.loads((directory / f"{name}.json").read_text())
    mask = Image.new("L", Image.open(directory / content["imagePath"]).size)
    for shape in content["shapes"]:
        ImageDraw.Draw(mask).polygon([tuple(point) for point in shape["points"]], outline=1, fill=1)
    return np.array(mask)


def read_with_nibabel(directory, name):
    volume = nibabel.load(directory / f"{name}_mask.nii.gz")
    assert nibabel.aff2axcodes(volume.affine) == ("L", "P", "S")  # as ITK places a raster image
    return np.asarray(volume.dataobj)[..., 0].T


def read_with_pynrrd(directory, name):
    voxels, header = nrrd.read(str(directory / f"{name}.seg.nrrd"))
    assert (header["Segment0_Name"], header["Segment0_LabelValue"]) == ("lesion", "1")
    return voxels[..., 0].T


def read_with_highdicom(directory, name):
    source = pydicom.dcmread(directory / f"images/{name}.dcm")
    seg = highdicom.seg.segread(directory / f"{name}_seg.dcm")
    assert seg.PatientID == source.PatientID
    return seg.get_pixels_by_source_instance([source.SOPInstanceUID], ignore_spatial_locations=True)[0, ..., 0]


READERS = {
    "coco": read_with_pycocotools,
    "labelme": read_as_labelme_does,
    "nifti": read_with_nibabel,
    "nrrd": read_with_pynrrd,
    "dicom-seg": read_with_highdicom,
}


def make_asymmetric_mask():
    """Return a mask with a lobe, a hole and a second component."""
    mask = cv2.ellipse(np.zeros(SHAPE, np.uint8), (85, 65), (70, 42), 20, 0, 360, 1, -1)
    cv2.circle(mask, (140, 50), 30, 1, -1)
    cv2.circle(mask, (65, 60), 9, 0, -1)
    return cv2.circle(mask, (200, 120), 16, 1, -1)


@pytest.mark.parametrize("source", ["a.png", "a.dcm"])
@pytest.mark.parametrize("format", READERS)
def test_convert_round_trip_preserves_holes_and_components(tmp_path, format, source):
    mask = make_asymmetric_mask()
    save_image(tmp_path / "data/a_mask.png", mask * 255)
    if source == "a.png":
        save_image(tmp_path / "data/a.png", make_speckle(0, SHAPE))
    else:
        save_dicom(tmp_path / "data/a.dcm", make_speckle(0, SHAPE), PatientID="P17", PixelSpacing=[0.2, 0.1])
    run_cli("convert", tmp_path / "data", "--format", format, "--out", tmp_path / "out")
    for back in (READERS[format](tmp_path / "out", "a"), load_ground_truth_masks(tmp_path / "out")["a"]):
        assert compute_dice(back, mask) >= 0.98
        assert (back[57, 62], back[120, 200]) == (0, 1)
    assert np.array_equal(load_ground_truth_masks(tmp_path / "out")["a"], mask)
    assert load_dataset(tmp_path / "out").cases[0].spacing == (None if source == "a.png" else (0.2, 0.1))


@pytest.mark.parametrize("format", READERS)
def test_predictions_load_as_dataset_only_if_accepted(run, phantoms, tmp_path, format):
    best = read_csv(run / "cases.csv").query("split == 'test'").sort_values("predicted_pixels")["id"].iloc[-1]
    image = save_image(tmp_path / "a.png", Image.open(phantoms / f"images/{best}.png").resize((600, 450)))
    run_cli("predict", run, image, "--format", format, "--out", tmp_path / "out")
    mask = Predictor.load(run)(image).mask
    assert compute_dice(READERS[format](tmp_path / "out", "a"), mask) >= 0.98
    assert not load_dataset(tmp_path / "out", strict=False).cases
    assert compute_dice(load_ground_truth_masks(tmp_path / "out", accept_predictions=True)["a"], mask) >= 0.98


def test_corrected_prediction_is_ground_truth(run, tmp_path):
    run_cli(
        "predict",
        run,
        save_image(tmp_path / "a.png", make_speckle(0)),
        "--format",
        "labelme",
        "--out",
        tmp_path / "out",
    )
    content = json.loads((tmp_path / "out/a.json").read_text())
    content["shapes"] = [{"label": "lesion", "points": [[20, 10], [50, 10], [50, 30], [20, 30]]}]
    (tmp_path / "out/a.json").write_text(json.dumps(content))
    assert load_ground_truth_masks(tmp_path / "out")["a"].sum() == 600


def write_prediction(source, directory, format, labels, classes=("lesion",)):
    """Write `labels` as `predict` does, without a model."""
    item = AnnotatedImage("a", make_speckle(0), Prediction.from_labels(labels), classes, source, directory)
    encoded = encode_annotation(item, format)
    files = encoded.files | ({"annotations.json": build_coco_file([encoded.coco])} if encoded.coco else {})
    OutputDirectory(directory, "prediction").write(files)
    return directory


@pytest.mark.parametrize("format", READERS)
def test_normal_image_is_normal_after_convert(tmp_path, format):
    save_image(write_pairs(tmp_path / "data", 2) / "masks/scan1.png", make_box_mask(value=0))
    run_cli("convert", tmp_path / "data", "--format", format, "--out", tmp_path / "out")
    assert [mask.sum() for mask in load_ground_truth_masks(tmp_path / "out").values()] == [600, 0]


@pytest.mark.parametrize(
    ("format", "name", "key"), [("labelme", "a.json", "shapes"), ("coco", "annotations.json", "annotations")]
)
def test_deleted_false_positive_makes_image_normal(tmp_path, format, name, key):
    source = save_image(tmp_path / "a.png", make_speckle(0))
    directory = write_prediction(source, tmp_path / "data/predictions", format, make_box_mask(value=1))
    (directory / name).write_text(json.dumps(json.loads((directory / name).read_text()) | {key: []}))
    for root in (directory, directory.parent):
        assert [mask.sum() for mask in load_ground_truth_masks(root).values()] == [0]


def test_png_with_several_classes_is_read_back_after_editing_as_rgb(tmp_path):
    labels, classes = make_box_mask(value=2) + make_box_mask(0, 40, 10, 50, value=1), ["mass", "shadow"]
    write_prediction(save_image(tmp_path / "a.png", make_speckle(0)), tmp_path, "png", labels, classes)
    save_image(tmp_path / "a_mask.png", Image.open(tmp_path / "a_mask.png"), "RGB")
    assert np.array_equal(load_ground_truth_masks(tmp_path, classes)["a"], labels)


POSITION = {"ImagePositionPatient": [5, 6, 7], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}


@pytest.mark.parametrize(
    "tags",
    [
        {"SOPClassUID": pydicom.uid.UltrasoundMultiFrameImageStorage, "NumberOfFrames": 1},
        {"SOPClassUID": pydicom.uid.EnhancedUSVolumeStorage, "NumberOfFrames": 1, "FrameOfReferenceUID": "1.2.3"},
        {**POSITION, "FrameOfReferenceUID": "1.2.3", "PixelSpacing": [0.2, 0.1]},
        {**POSITION, "FrameOfReferenceUID": "1.2.3"},
        {"FrameOfReferenceUID": "1.2.3", "PixelSpacing": [0.2, 0.1], "SliceThickness": None},
    ],
    ids=["multi-frame", "enhanced", "no thickness", "no spacing", "no position"],
)
def test_dicom_seg_is_written_for_incomplete_header(tmp_path, tags):
    source = save_dicom(tmp_path / "a.dcm", make_speckle(0), PatientID="P17", **tags)
    directory = write_prediction(tmp_path / "a.dcm", tmp_path / "out", "dicom-seg", make_box_mask(value=1))
    assert np.array_equal(read_with_highdicom(directory, "a"), make_box_mask(value=1))
    assert np.array_equal(load_ground_truth_masks(directory, accept_predictions=True)["a"], make_box_mask(value=1))
    (reference,) = pydicom.dcmread(directory / "a_seg.dcm").ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert reference.ReferencedSOPClassUID == source.SOPClassUID


@pytest.mark.parametrize("format", ["png", *READERS])
@pytest.mark.parametrize(
    ("classes", "expected"), [(["mass", "shadow"], ("mass", "shadow")), (["benign", "malignant"], ("lesion",))]
)
def test_several_classes_are_read_back(tmp_path, format, classes, expected):
    labels = make_box_mask(value=2) + make_box_mask(0, 40, 10, 50, value=1)
    source = save_image(tmp_path / "a.png", make_speckle(0))
    directory = write_prediction(source, tmp_path if format == "png" else tmp_path / "out", format, labels, classes)
    assert load_dataset(directory, accept_predictions=True).classes == expected
    assert (
        compute_dice(load_ground_truth_masks(directory, classes, accept_predictions=True)["a"] == 2, labels == 2) == 1
    )
