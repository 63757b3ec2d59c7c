"""Exports of annotation tools, generated according to the tools' documentation."""

import json

import cv2
import highdicom
import nibabel
import nrrd
import numpy as np
import pytest
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from bus_seg import InputError
from bus_seg.datasets import load_dataset
from tests.support import (
    compute_dice,
    get_cli_error,
    load_ground_truth_masks,
    make_box_mask,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_dicom,
    save_image,
    write_pairs,
)

CORNERS = [[20, 10], [50, 10], [50, 30], [30, 30], [30, 50], [20, 50]]
L_SHAPE = make_box_mask(value=1) | make_box_mask(20, 30, 30, 50, value=1)  # the interior of CORNERS; it has no symmetry
PATHOLOGIES = ["benign", "malignant"]


def write_labelme(root):
    shapes = [{"label": "Malignant", "points": CORNERS, "shape_type": "polygon", "group_id": None}]
    content = {"shapes": shapes, "imagePath": "..\\elsewhere\\a.png", "imageHeight": 60, "imageWidth": 80}
    (root / "a.json").write_text(json.dumps(content))


def write_voc(root):
    save_image(root / "SegmentationClass/a.png", L_SHAPE[..., None] * np.array([9, 90, 200], np.uint8))
    save_image(root / "SegmentationObject/a.png", L_SHAPE[..., None] * np.array([128, 0, 0], np.uint8))
    (root / "labelmap.txt").write_text("# label:color_rgb\nbackground:0,0,0::\nbenign:1,2,3::\nmalignant:9,90,200::")


def write_roboflow(root):
    save_image(root / "a_mask.png", L_SHAPE * 2)
    (root / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, benign\n2, malignant")


def write_cvat_polygon(root):
    points = ";".join(f"{x},{y}" for x, y in CORNERS)
    image = f'<image name="a.png" width="80" height="60"><polygon label="malignant" points="{points}"/></image>'
    (root / "annotations.xml").write_text(f"<annotations>{image}</annotations>")


def write_cvat_brush(root):
    runs = ", ".join(map(str, [0, 610, *[20, 10] * 19, 20]))
    brush = f'<mask label="malignant" rle="{runs}" left="20" top="10" width="30" height="40"/>'
    image = f'<image name="a.png" width="80" height="60">{brush}</image>'
    (root / "annotations.xml").write_text(f"<annotations>{image}</annotations>")


def write_label_studio_polygon(root):
    value = {"points": (np.array(CORNERS) / (0.8, 0.6)).tolist(), "polygonlabels": ["malignant"]}
    result = {"type": "polygonlabels", "original_width": 80, "original_height": 60, "value": value}
    task = {"id": 1, "data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"id": 1, "result": [result]}]}
    (root / "project.json").write_text(json.dumps([task]))


def write_label_studio_brush(root):
    save_image(root / "masks/task-7-annotation-3-by-1-tag-malignant-0.png", L_SHAPE * 255)
    (root / "project.json").write_text(json.dumps([{"id": 7, "data": {"image": "a.png"}, "annotations": [{"id": 3}]}]))


def write_slicer(root):
    """Cropped to the segment, as Slicer may save it."""
    header = {"space": "left-posterior-superior", "space directions": np.eye(3), "space origin": [20, 10, 0]}
    segment = {"Segment0_Name": "malignant", "Segment0_LabelValue": "1", "Segment0_Layer": "0"}
    nrrd.write(str(root / "a.seg.nrrd"), L_SHAPE[10:50, 20:50].T[..., None], header | segment)


@pytest.mark.parametrize(
    "write_export",
    [
        write_labelme,
        write_voc,
        write_roboflow,
        write_cvat_polygon,
        write_cvat_brush,
        write_label_studio_polygon,
        write_label_studio_brush,
        write_slicer,
    ],
)
def test_export_loads_as_dataset_and_as_predictions(tmp_path, write_export):
    for directory in ("data", "plain"):
        save_image(tmp_path / directory / "a.png", make_speckle(0))
    save_image(tmp_path / "plain/a_mask.png", L_SHAPE * 255)
    (tmp_path / "alone").mkdir()
    for directory in ("data", "alone"):
        write_export(tmp_path / directory)
    assert np.array_equal(load_ground_truth_masks(tmp_path / "data", PATHOLOGIES)["a"], 2 * L_SHAPE)
    run_cli("score", tmp_path / "plain", tmp_path / "alone", "--out", tmp_path / "one")
    run_cli("score", tmp_path / "data", tmp_path / "plain", "--out", tmp_path / "two")
    assert read_summary(tmp_path / "one")["dice"] == read_summary(tmp_path / "two")["dice"] == 1


@pytest.mark.parametrize("stored", ["as ITK does", "from the far corner"])
def test_nifti_mask_is_aligned_by_its_header(tmp_path, stored):
    save_image(tmp_path / "images/a.png", make_speckle(0))
    (tmp_path / "masks").mkdir()
    affine, voxels = np.diag([-1.0, -1, 1, 1]), L_SHAPE.T
    if stored == "from the far corner":
        affine, voxels = nibabel.affines.from_matvec(np.eye(3), [-79, -59, 0]), L_SHAPE.T[::-1, ::-1]
    nibabel.save(nibabel.Nifti1Image(voxels[..., None], affine), tmp_path / "masks/a.nii.gz")
    assert np.array_equal(load_ground_truth_masks(tmp_path)["a"], L_SHAPE)


def test_nnunet_dataset_and_predictions_are_paired(tmp_path):
    files = {
        "imagesTr/a_0000": make_speckle(0),
        "labelsTr/a": L_SHAPE,
        "imagesTs/b_0000": make_speckle(1),
        "../masks/a": L_SHAPE,
    }
    for name, pixels in files.items():
        (path := tmp_path / f"data/{name}.nii.gz").parent.mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(pixels.T[..., None], np.diag([-1.0, -1, 1, 1])), path)
    (tmp_path / "data/dataset.json").write_text('{"labels": {"background": 0, "mass": 1}}')
    dataset = load_dataset(tmp_path / "data")
    assert (len(dataset.cases), len(dataset.unannotated_cases)) == (1, 1)
    assert np.array_equal(*load_ground_truth_masks(tmp_path / "data").values(), L_SHAPE)
    run_cli("score", tmp_path / "data", tmp_path / "masks", "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["dice"] == 1


def test_dicom_seg_is_paired_by_uid(run, tmp_path):
    required = ("PatientID", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber")
    tags = dict.fromkeys(required, "") | {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    save_dicom(tmp_path / "data/1.dcm", make_speckle(0), **tags)
    source = save_dicom(tmp_path / "data/2.dcm", make_speckle(1), **tags)
    segment = highdicom.seg.SegmentDescription(1, "Mass", codes.SCT.Tissue, codes.SCT.Mass, "MANUAL")
    seg = highdicom.seg.Segmentation(
        [source], L_SHAPE, "BINARY", [segment], generate_uid(), 1, generate_uid(), 1, *"abcd"
    )
    seg.save_as(tmp_path / "data/1_seg.dcm")
    masks = load_ground_truth_masks(tmp_path / "data")
    assert list(masks) == ["2"]
    assert np.array_equal(masks["2"], L_SHAPE)
    run_cli("predict", run, tmp_path / "data", "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/images.csv")["id"].tolist() == ["1", "2"]


def test_masks_are_paired_by_number(tmp_path):
    for n in (1, 2, 10):
        save_image(tmp_path / f"Scan_of_{n}.png", make_speckle(n))
        save_image(tmp_path / f"mask_{n:03}.png", make_box_mask(x1=50 + n))
    assert {name: mask.sum() for name, mask in load_ground_truth_masks(tmp_path).items()} == {
        f"Scan_of_{n}": 20 * (30 + n) for n in (1, 2, 10)
    }


def test_mask_with_same_aspect_ratio_is_resized_with_warning(tmp_path, capfd):
    save_image(tmp_path / "data/a.png", make_speckle(0))
    save_image(tmp_path / "data/a_mask.png", cv2.resize(L_SHAPE * 255, (160, 120), interpolation=cv2.INTER_NEAREST))
    assert np.array_equal(load_ground_truth_masks(tmp_path / "data")["a"], L_SHAPE)
    run_cli("convert", tmp_path / "data", "--to", "coco", "--out", tmp_path / "out")
    assert "resized to fit" in capfd.readouterr().err


def test_label_column_is_detected_by_content(tmp_path):
    (write_pairs(tmp_path, 2) / "list.csv").write_text("Bild,Art\nscan0,B\nscan1,M")
    assert [case.label for case in load_dataset(tmp_path).cases] == PATHOLOGIES
    (tmp_path / "list.csv").write_text("Bild,Reader,Biopsy\nscan0,benign,benign\nscan1,benign,malignant")
    with pytest.raises(InputError, match="both `reader` and `biopsy`"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("name", "codec"), [("clip.avi", "MJPG"), ("clip.mp4", "mp4v")])
def test_clip_is_predicted_per_frame(run, phantoms, tmp_path, name, codec):
    best = read_csv(run / "cases.csv").query("split == 'test'").sort_values("dice", ascending=False)["id"].iloc[0]
    image, ground_truth = (cv2.imread(str(phantoms / kind / f"{best}.png")) for kind in ("images", "masks"))
    height, width = (side // 2 * 2 for side in image.shape[:2])
    clip = cv2.VideoWriter(str(tmp_path / name), cv2.VideoWriter.fourcc(*codec), 10, (width, height))
    for _ in range(3):
        clip.write(np.ascontiguousarray(image[:height, :width]))
    clip.release()
    run_cli("predict", run, tmp_path / name, "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/images.csv")["frame"].tolist() == [0, 1, 2]
    assert compute_dice(cv2.imread(str(tmp_path / "out/clip_frame0002_mask.png")), ground_truth[:height, :width]) > 0.6


def test_playlist_with_video_extension_is_rejected(run, tmp_path):
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.avi")
    assert "is not a readable MP4" in get_cli_error("predict", run, tmp_path / "clip.mp4", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"shapes": [], "imagePath": "a.png", "imageHeight": 90000, "imageWidth": 90000}'),
        ("a.xml", '<annotations><image name="a.png" width="90000" height="90000"/></annotations>'),
        ("a_mask.nrrd", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 90000 90000 1\nencoding: gzip\n\n"),
    ],
)
def test_declared_size_over_limit_is_rejected(tmp_path, name, content):
    save_image(tmp_path / "a.png", make_speckle(0))
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="limit"):
        load_ground_truth_masks(tmp_path)


def test_unnamed_mask_beside_several_images_is_an_orphan(tmp_path):
    for name, image in (("left", make_speckle(0)), ("right", make_speckle(1)), ("mask", make_box_mask())):
        save_image(tmp_path / f"{name}.png", image)
    with pytest.raises(InputError, match="is a mask without an image"):
        load_dataset(tmp_path)
