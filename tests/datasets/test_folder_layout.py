import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks

from bus_seg import InputError, load_dataset
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.samples import read_samples
from tests.support import (
    load_ground_truth_masks,
    make_blob_mask,
    make_box_mask,
    make_speckle,
    read_csv,
    run_cli,
    save_image,
    write_pairs,
)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("{}.PNG", "{}_mask.png"),
        ("data_with_GT/{}.bmp", "data_with_GT/{}-seg.png"),
        ("a/b/Images/{}.tif", "a/b/Ground Truth/{}_GT.png"),
        ("{}.png", "mask_{}.png"),
        ("segmentation/{}_lesion_1.png", "segmentation/{}_lesion_1_mask.png"),
        ("original/{}.png", "GT/{}.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("{}_image.png", "{}_label.png"),
        ("imagesTr/{}_0000.png", "labelsTr/{}.png"),
    ],
)
def test_usual_namings_pair_each_image_with_its_own_mask(tmp_path, image, mask):
    masks = load_ground_truth_masks(write_pairs(tmp_path, 3, image, mask))
    assert [int(mask.sum()) for mask in masks.values()] == [600, 620, 640]


def test_one_stem_in_two_directories(tmp_path):
    for n, label in enumerate(("benign", "malignant")):
        save_image(tmp_path / label / "images/1.png", make_speckle(n))
        save_image(tmp_path / label / "masks/1.png", make_box_mask(x1=50 + n))
    masks = load_ground_truth_masks(tmp_path, ["benign", "malignant"])
    assert np.array_equal(masks["benign_images_1"], make_box_mask(value=1))
    assert np.array_equal(masks["malignant_images_1"], make_box_mask(x1=51, value=2))


@pytest.mark.parametrize(
    "rows",
    [
        ["Image;Patient ID;Label;Spacing;Site", "scan0.png;007;Benign;0,1;A", "SCAN1;7;malignant;;B"],
        [
            "image,mask,patient,label,spacing,site",
            r"C:\study\images\scan0.png,masks\scan0.png,007,benign,0.1,A",
            "scan1.png,scan1.png,7,malignant,,B",
        ],
    ],
)
def test_a_manifest_describes_the_cases(tmp_path, rows):
    (write_pairs(tmp_path, 2) / "study.csv").write_text("\n".join(rows))
    cases = load_dataset(tmp_path).cases
    assert [(c.patient, c.label, c.spacing, c.extra) for c in cases] == [
        ("007", "benign", (0.1, 0.1), {"site": "A"}),
        ("7", "malignant", None, {"site": "B"}),
    ]
    assert [int(mask.sum()) for mask in load_ground_truth_masks(tmp_path).values()] == [600, 620]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,patient\nscan0.png,1", r"scan1\.png: has no row"),
        ("image,patient\nscan0.png,1\nscan1.png,", "row 3: `patient` is empty"),
        ("image,patient\nscan0.png,1\nscan1.png,1\nscan0.png,2", "again, with other values"),
        ("image,spacing\nscan0.png,80\nscan1.png,80", "millimetres per pixel"),
        ("picture,patient\nother.png,1", "no column that names the images"),
        ("image,mask\nscan0.png,gone.png\nscan1.png,scan1.png", r"gone\.png: cannot be read"),
    ],
)
def test_a_faulty_manifest_stops_with_its_cause(tmp_path, text, cause):
    (write_pairs(tmp_path, 2) / "study.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_ground_truth_masks(tmp_path)


@pytest.mark.parametrize("column", ["Patient Name", "SubjectID", "case", "doctor"])
def test_patients_are_grouped_or_their_absence_is_reported(tmp_path, column):
    (write_pairs(tmp_path) / "study.csv").write_text(f"image,{column}\nscan0,P1\nscan1,p1\nscan2,P2")
    dataset = load_dataset(tmp_path)
    groups = find_groups(read_samples(dataset))
    by_column = [kind for kind in groups.evidence[dataset.name] if "column" in kind]
    assert (len(set(groups.names)), len(by_column)) == ((3, 0) if column == "doctor" else (2, 1))


def test_a_mask_without_its_image_is_named(tmp_path):
    (write_pairs(tmp_path) / "images/scan1.png").unlink()
    with pytest.raises(InputError, match=r"scan1\.png: is a mask without an image"):
        load_dataset(tmp_path)


def test_image_without_a_mask_is_unannotated(tmp_path):
    (write_pairs(tmp_path) / "masks/scan1.png").unlink()
    dataset = load_dataset(tmp_path)
    assert [case.id for case in dataset.cases] == ["scan0", "scan2"]
    assert [case.id for case in dataset.unannotated_cases] == ["scan1"]
    assert "normal" not in " ".join(dataset.notes)


def test_label_maps_with_named_and_ignored_values(tmp_path):
    save_image(tmp_path / "a.png", make_speckle(0))
    save_image(
        tmp_path / "a_mask.png",
        make_box_mask(value=10) + make_box_mask(0, 0, 9, 9, value=20) + make_box_mask(60, 40, 70, 50, value=99),
    )
    (tmp_path / "classes.csv").write_text("value,name\n0,background\n20,shadow\n10,mass\n99,ignore")
    assert load_dataset(tmp_path).classes == ("mass", "shadow")
    expected = make_box_mask(value=1) + make_box_mask(0, 0, 9, 9, value=2) + make_box_mask(60, 40, 70, 50, value=255)
    assert np.array_equal(load_ground_truth_masks(tmp_path, ["mass", "shadow"])["a"], expected)


def test_yolo_polygons(tmp_path):
    save_image(tmp_path / "images/train/a.png", make_speckle(0))
    save_image(tmp_path / "images/train/b.png", make_speckle(1))
    (tmp_path / "labels/train").mkdir(parents=True)
    (tmp_path / "data.yaml").write_text("names: [benign, malignant]")
    (tmp_path / "labels/train/a.txt").write_text("1 0.25 0.166667 0.625 0.166667 0.625 0.5 0.25 0.5\n\n")
    assert [case.id for case in load_dataset(tmp_path).unannotated_cases] == ["b"]
    (tmp_path / "labels/train/b.txt").touch()
    masks = load_ground_truth_masks(tmp_path, ["benign", "malignant"])
    assert np.array_equal(masks["a"], make_box_mask(value=2))
    assert not masks["b"].any()
    (tmp_path / "labels/train/a.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(InputError, match="not boxes"):
        load_dataset(tmp_path)


def test_coco_polygons_and_run_lengths_agree_with_pycocotools(tmp_path):
    raster = make_blob_mask(np.random.default_rng(0), (60, 80), 3)
    ring = [10.2, 5.5, 60.7, 12.1, 44.4, 50.3, 15.0, 40.9]
    packed = coco_masks.encode(np.asfortranarray(raster))
    segmentations = [
        [ring],
        {**packed, "counts": packed["counts"].decode()},
        {"size": [60, 80], "counts": [60, 120, 4620]},
    ]
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 80, "height": 60} for n in range(4)],
        "annotations": [
            {"image_id": n, "category_id": 1, "segmentation": item} for n, item in enumerate(segmentations)
        ],
        "categories": [{"id": 1, "name": "Mass"}],
    }
    for n in range(4):
        save_image(tmp_path / f"images/{n}.png", make_speckle(n))
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    masks = load_ground_truth_masks(tmp_path)
    expected = coco_masks.decode(coco_masks.frPyObjects([ring], 60, 80))[..., 0]
    assert (masks["0"] != expected).sum() < 0.015 * expected.sum()
    assert np.array_equal(masks["1"], raster)
    assert np.array_equal(masks["2"], make_box_mask(1, 0, 3, 60, value=1))
    assert "3" not in masks
    assert not load_ground_truth_masks(tmp_path, empty_is_normal=True)["3"].any()


@pytest.mark.parametrize("tool", ["ultralytics", "nnunet"])
def test_converted_datasets_keep_their_masks_and_split(tmp_path, tool):
    source = write_pairs(tmp_path / "source", 6)
    save_image(source / "masks/scan0.png", cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 18, 255, 9))
    run_cli("convert", source, "--to", tool, "--out", tmp_path / "out")
    restored = {name.removesuffix("_0000"): mask for name, mask in load_ground_truth_masks(tmp_path / "out").items()}
    assert restored.keys() == load_ground_truth_masks(source).keys()
    for name, mask in load_ground_truth_masks(source).items():
        assert (restored[name] != mask).sum() <= 0.005 * mask.sum()
    test_ids = read_csv(tmp_path / "out/split.csv").query("split == 'test'")["id"].tolist()
    directory = tmp_path / "out" / ("images/test" if tool == "ultralytics" else "labelsTs")
    assert [path.stem for path in sorted(directory.iterdir())] == test_ids


def test_keywords_are_read_whatever_their_width_case_and_full_stop(tmp_path):
    rows = "image,label,split\nscan0,Benign.,Train.\nscan1,\uff2d,\uff54est"
    (write_pairs(tmp_path, 2) / "list.csv").write_text(rows, encoding="utf-8")
    assert [(c.label, c.subset) for c in load_dataset(tmp_path).cases] == [("benign", "train"), ("malignant", "test")]


def test_a_yes_or_no_label_makes_no_image_normal(tmp_path):
    (write_pairs(tmp_path, 2) / "list.csv").write_text("image,label\nscan0,Y\nscan1,N")
    with pytest.raises(InputError, match="`N` may mean normal or no"):
        load_dataset(tmp_path)


def test_the_innermost_directory_gives_the_label(tmp_path):
    write_pairs(tmp_path / "normal/malignant", 1)
    assert load_dataset(tmp_path)[0].label == "malignant"


def test_a_copied_result_table_labels_no_image(tmp_path):
    rows = "id,file,frame,lesion,confidence,class\nscan0,scan0.png,0,1,0.9,benign\nscan0,scan0.png,0,2,0.5,malignant"
    (write_pairs(tmp_path, 2) / "lesions.csv").write_text(rows)
    assert [case.label for case in load_dataset(tmp_path).cases] == [None, None]
