"""Only positive evidence makes an image normal or a file ground truth, in every format."""

import json

import cv2
import nrrd
import numpy as np
import pytest
from PIL import Image

from bus_seg import InputError
from bus_seg.datasets import load_dataset
from tests.support import (
    get_cli_error,
    load_ground_truth_masks,
    make_box_mask,
    make_speckle,
    read_summary,
    run_cli,
    save_image,
    write_pairs,
)

LESION, SHADOW, SHIFTED, HOLE = (20, 10, 50, 30), (25, 40, 45, 55), (26, 12, 56, 32), (30, 15, 40, 25)
FULL_IMAGE = (0, 0, 80, 60)
LABELS = ["malignant", "benign"]


def to_mask(box):
    return make_box_mask(*box, value=1)


def to_corners(box):
    x0, y0, x1, y1 = box
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])


def write_scans(root, count, pattern="scan{}.png"):
    for index in range(count):
        save_image(root / pattern.format(index), make_speckle(index))
    return root


# Each writer takes a list of (class name, box) pairs for each image. A box of None makes the name an image-level tag.
def write_coco(root, shapes):
    names = sorted({name for pairs in shapes for name, _ in pairs})
    content = {
        "images": [{"id": i, "file_name": f"scan{i}.png", "width": 80, "height": 60} for i in range(len(shapes))],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {
                "image_id": i,
                "category_id": names.index(name),
                "segmentation": box and [to_corners(box).ravel().tolist()],
            }
            for i, pairs in enumerate(shapes)
            for name, box in pairs
        ],
    }
    (root / "result.json").write_text(json.dumps(content))
    return content


def write_cvat(root, shapes, attributes=lambda name, box: ""):
    def format_element(name, box):
        points = ";".join(f"{x},{y}" for x, y in to_corners(box)) if box else ""
        return f'<{"polygon" if box else "tag"} label="{name}" points="{points}" {attributes(name, box)}/>'

    images = [
        f'<image name="scan{i}.png" width="80" height="60">{"".join(format_element(*pair) for pair in pairs)}</image>'
        for i, pairs in enumerate(shapes)
    ]
    (root / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")


def write_labelme(root, shapes, image_path="scan{}.png".format):
    for index, pairs in enumerate(shapes):
        content = {
            "shapes": [{"label": name, "points": to_corners(box).tolist()} for name, box in pairs if box],
            "flags": {name: True for name, box in pairs if not box},
            "imagePath": image_path(index),
        }
        (root / f"scan{index}.json").write_text(json.dumps(content | {"imageHeight": 60, "imageWidth": 80}))


def write_label_studio(root, shapes):
    def build_result(name, box):
        if not box:
            return {"type": "choices", "value": {"choices": [name]}}
        value = {"points": (to_corners(box) / (0.8, 0.6)).tolist(), "polygonlabels": [name]}
        return {"type": "polygonlabels", "original_width": 80, "original_height": 60, "value": value}

    results = [[build_result(*pair) for pair in pairs] for pairs in shapes]
    tasks = [
        {"id": i, "data": {"image": f"scan{i}.png"}, "annotations": [{"id": i, "result": result}]}
        for i, result in enumerate(results)
    ]
    (root / "project.json").write_text(json.dumps(tasks))


def write_yolo(root, shapes, class_list="classes.txt"):
    names = sorted({name for pairs in shapes for name, _ in pairs})
    (root / "labels").mkdir()
    if class_list:
        (root / class_list).write_text(f"names: {names}" if class_list.endswith("yaml") else "\r\n".join(names))
    for index, pairs in enumerate(shapes):
        rows = [[names.index(name), *(to_corners(box) / (80, 60)).ravel()] for name, box in pairs]
        (root / f"labels/scan{index}.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))


def write_label_studio_yolo(root, shapes):
    write_yolo(root, shapes)
    (root / "notes.json").write_text('{"info": {"contributor": "Label Studio"}}')


def write_cvat_masks(root, shapes):
    (root / "labelmap.txt").write_text("background:0,0,0::\nmass:250,50,80::")
    for index, pairs in enumerate(shapes):
        mask = to_mask(pairs[0][1]) if pairs else np.zeros((60, 80), np.uint8)
        save_image(root / f"SegmentationClass/scan{index}.png", mask[..., None] * np.array([250, 50, 80], np.uint8))


def write_slicer(root, shapes):
    for index, pairs in enumerate(shapes):
        header = {"space": "left-posterior-superior", "space directions": np.eye(3), "space origin": [0, 0, 0]}
        for n, (name, _) in enumerate(pairs):
            header |= {f"Segment{n}_Name": name, f"Segment{n}_LabelValue": str(n + 1), f"Segment{n}_Layer": "0"}
        labels = sum(to_mask(box) * value for value, (_, box) in enumerate(pairs, 1))
        nrrd.write(str(root / f"scan{index}.seg.nrrd"), labels.T[..., None], header)


DOCUMENT_WRITERS = [write_coco, write_cvat, write_labelme, write_label_studio]


def get_areas(root, **options):
    return {name: int(mask.sum()) for name, mask in load_ground_truth_masks(root, **options).items()}


@pytest.mark.parametrize("write_export", [*DOCUMENT_WRITERS, write_label_studio_yolo, write_cvat_masks])
def test_listed_image_without_shape_is_unannotated(tmp_path, write_export):
    write_export(write_scans(tmp_path, 3), [[("mass", LESION)], [], []])
    dataset = load_dataset(tmp_path)
    assert [case.id for case in dataset.cases] == ["scan0"]
    assert "2 images, such as 'scan1', have an entry without a shape" in " ".join(dataset.notes)
    assert get_areas(tmp_path, empty_is_normal=True) == {"scan0": 600, "scan1": 0, "scan2": 0}
    (tmp_path / "manifest.csv").write_text("image,label\nscan0,benign\nscan1,normal\nscan2,")
    assert get_areas(tmp_path) == {"scan0": 600, "scan1": 0}


@pytest.mark.parametrize("write_export", DOCUMENT_WRITERS)
def test_normal_tag_makes_image_normal(tmp_path, write_export):
    write_export(write_scans(tmp_path, 3), [[("mass", LESION)], [("Normal", None)], [("reviewed", None)]])
    assert get_areas(tmp_path) == {"scan0": 600, "scan1": 0}


def test_listed_image_without_shape_is_empty_prediction(tmp_path):
    (tmp_path / "predictions").mkdir()
    write_coco(tmp_path / "predictions", [[("mass", LESION)], []])
    run_cli("score", write_pairs(tmp_path / "data", 2), tmp_path / "predictions", "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["dice"] == 0.5


@pytest.mark.parametrize(("box", "expected"), [([20, 10, 30, 20], ["scan0", "scan1"]), ([25, 40, 20, 15], ["scan0"])])
def test_lesion_with_only_a_box_makes_image_unannotated(tmp_path, box, expected):
    content = write_coco(write_scans(tmp_path, 2), [[("mass", LESION)]] * 2)
    content["annotations"].append({"image_id": 1, "category_id": 0, "segmentation": [], "bbox": box})
    (tmp_path / "result.json").write_text(json.dumps(content))
    assert list(get_areas(tmp_path, empty_is_normal=True)) == expected


def test_degenerate_polygon_is_ignored_and_reported(tmp_path):
    content = write_coco(write_scans(tmp_path, 2), [[("mass", LESION)]] * 2)
    content["annotations"][1]["segmentation"].append([20, 50, 21, 50])
    (tmp_path / "result.json").write_text(json.dumps(content))
    assert get_areas(tmp_path) == {"scan0": 600, "scan1": 600}
    assert "'scan1' has a polygon of fewer than 3 points" in " ".join(load_dataset(tmp_path).notes)
    content["annotations"][1]["segmentation"].append([20, 50, 21])
    (tmp_path / "result.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"the entry of 'scan1\.png' is not valid"):
        load_dataset(tmp_path)


PREDICTION_NAMES = ["{}-pred.png", "{}_pred_mask.png", "{}_mask_predicted.png", "pred_{}.png", "{}_prob.png"]
PREDICTION_NAMES += ["predictions/{}.png", "pred_masks/{}.png", "masks/pred/{}_mask.png", "{}_auto_seg.png"]


@pytest.mark.parametrize("name", PREDICTION_NAMES)
def test_file_named_as_prediction_is_not_ground_truth(tmp_path, name):
    write_scans(tmp_path, 2)
    save_image(tmp_path / "scan0_mask.png", make_box_mask(*LESION))
    paths = [save_image(tmp_path / name.format(stem), make_box_mask(*SHIFTED)) for stem in ("scan0", "scan1")]
    assert get_areas(tmp_path) == get_areas(tmp_path, masks="*_mask.png") == {"scan0": 600}
    assert all("named as predictions" in load_dataset(tmp_path).excluded_files[path] for path in paths)


def test_directory_with_masks_and_predictions_is_scored_against_itself(tmp_path):
    write_pairs(tmp_path / "data", 1, "{}-img.png", "{}-mask.png")
    save_image(tmp_path / "data/scan0-pred.png", make_box_mask(38, 10, 68, 30))
    run_cli("score", tmp_path / "data", tmp_path / "data", "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["dice"] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{}_unet.png", "its suffix '_unet'"),
        ("{}_unet_mask.png", "its suffix '_unet_mask'"),
        ("{}_mask_v2.png", "its suffix '_mask_v2'"),
        ("output/{}.png", "its directory 'output'"),
        ("{}_seg.png", "differently"),
        ("{}_lesion.png", "differently"),
        ("masks_reader2/{}.png", "differently"),
        ("{}_mask.bmp", "differently"),
        ("{}_mask_2.png", "a second reader's.*bus-seg score"),
    ],
)
def test_ambiguous_second_mask_requires_pattern(tmp_path, name, cause):
    for index in range(2):
        save_image(tmp_path / f"scan{index}_mask.png", make_box_mask(*LESION))
        save_image(tmp_path / name.format(f"scan{index}"), make_box_mask(*SHIFTED))
    with pytest.raises(InputError, match=cause) as error:
        load_dataset(write_scans(tmp_path, 2))
    assert "masks=" in str(error.value)
    for pattern, box in (("*_mask.png", LESION), (name.format("*"), SHIFTED)):
        assert np.array_equal(load_ground_truth_masks(tmp_path, masks=pattern)["scan1"], to_mask(box))


@pytest.mark.parametrize("name", ["{}_unet.png", "unet/{}.png"])
def test_only_mask_with_ambiguous_name_requires_pattern(tmp_path, name):
    with pytest.raises(InputError, match="unet' does not tell ground truth from a prediction"):
        load_dataset(write_pairs(tmp_path, 2, "{}.png", name))
    assert get_areas(tmp_path, masks=name.format("*")) == {"scan0": 600, "scan1": 620}


@pytest.mark.parametrize("name", ["{}_roi.png", "{}_tumor_mask.png", "contours/{}.png", "masks/{}_m.png"])
def test_only_mask_with_ground_truth_name_loads(tmp_path, name):
    assert get_areas(write_pairs(tmp_path, 2, "{}.png", name)) == {"scan0": 600, "scan1": 620}


def test_pattern_that_matches_nothing_is_rejected(tmp_path):
    with pytest.raises(InputError, match="matches masks='reader3'"):
        load_dataset(write_pairs(tmp_path), masks="reader3")


def test_occasional_overlap_loads_as_two_lesions(tmp_path):
    write_pairs(tmp_path, 4, "{}.png", "{}_mask.png")
    save_image(tmp_path / "scan0_mask_1.png", make_box_mask(*SHIFTED))
    save_image(tmp_path / "scan1_mask_1.png", make_box_mask(*SHADOW))
    assert get_areas(tmp_path) == {"scan0": 1200 - 24 * 18, "scan1": 620 + 300, "scan2": 640, "scan3": 660}
    assert "'scan0' has two masks that mostly overlap" in " ".join(load_dataset(tmp_path).notes)


@pytest.mark.parametrize("write_export", [*DOCUMENT_WRITERS, write_yolo])
def test_second_reader_in_one_document_is_rejected(tmp_path, write_export):
    write_export(write_scans(tmp_path, 2), [[("benign", LESION), ("malignant", SHIFTED)]] * 2)
    with pytest.raises(InputError, match="2 of 2 images have two masks that mostly overlap"):
        load_dataset(tmp_path)


def test_mask_and_document_must_agree(tmp_path):
    write_labelme(write_pairs(tmp_path, 1, "{}.png", "{}_mask.png"), [[("mass", (21, 9, 51, 30))]])
    assert get_areas(tmp_path) == {"scan0": 600}
    write_labelme(tmp_path, [[("mass", SHIFTED)]])
    with pytest.raises(InputError, match=r"scan0\.json annotate scan0\.png differently"):
        load_dataset(tmp_path)
    assert np.array_equal(load_ground_truth_masks(tmp_path, masks="*.json")["scan0"], to_mask(SHIFTED))


def test_automatic_cvat_shapes_are_predictions(tmp_path):
    write_cvat(write_scans(tmp_path, 1), [[("mass", LESION)]], lambda *_: 'source="auto"')
    assert not load_dataset(tmp_path, strict=False).cases
    assert get_areas(tmp_path, accept_predictions=True) == {"scan0": 600}


@pytest.mark.parametrize("write_export", [*DOCUMENT_WRITERS, write_yolo, write_slicer])
def test_class_that_may_not_be_a_lesion_requires_setting(tmp_path, write_export):
    shapes = [[(name, LESION), ("shadow", SHADOW)] for name in ("benign", "malignant")]
    write_export(write_scans(tmp_path, 2), shapes)
    with pytest.raises(InputError, match=r"\['shadow'\] may or may not be lesions.*lesions='\[benign,malignant\]'"):
        load_dataset(tmp_path)
    lesions = ["Benign", "malignant"]
    assert get_areas(tmp_path, lesions=lesions) == {"scan0": 600, "scan1": 600}
    assert [case.label for case in load_dataset(tmp_path, lesions=lesions).cases] == ["benign", "malignant"]
    with pytest.raises(InputError, match="names none of the classes"):
        load_dataset(tmp_path, lesions=["mass"])


def test_synonyms_of_lesion_need_no_setting(tmp_path):
    write_coco(write_scans(tmp_path, 1), [[("Breast mass", LESION), ("BI-RADS 4a", SHADOW)]])
    assert get_areas(tmp_path) == {"scan0": 900}


@pytest.mark.parametrize("class_list", ["classes.txt", "labels/classes.txt", "obj.names", "data.yaml"])
def test_yolo_class_list_labels_images(tmp_path, class_list):
    write_yolo(
        write_scans(tmp_path, 3, "images/scan{}.png"), [[("malignant", LESION)], [("benign", LESION)], []], class_list
    )
    assert [case.label for case in load_dataset(tmp_path).cases] == ["malignant", "benign", None]


def test_yolo_boxes_beside_masks_are_ignored(tmp_path):
    write_yolo(write_pairs(tmp_path, 1), [[("mass", LESION)]])
    (tmp_path / "labels/scan0.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert get_areas(tmp_path) == {"scan0": 600}


def test_several_unnamed_yolo_classes_require_setting(tmp_path):
    write_yolo(write_scans(tmp_path, 1), [[("a", LESION), ("b", SHADOW)]], class_list=None)
    with pytest.raises(InputError, match=r"classes \['0', '1'\]"):
        load_dataset(tmp_path)
    assert get_areas(tmp_path, lesions=[1]) == {"scan0": 300}


def test_renumbered_labelme_files_are_rejected_and_renamed_ones_load(tmp_path):
    shapes = [[("mass", LESION)], [("mass", SHADOW)]]
    write_labelme(write_scans(tmp_path, 2), shapes, lambda index: f"scan{1 - index}.png")
    with pytest.raises(InputError, match=r"scan1\.json: is named after .*scan1\.png, but its `imagePath`.*scan0\.png"):
        load_dataset(tmp_path)
    write_labelme(tmp_path, shapes, "IMG_{}.png".format)
    assert get_areas(tmp_path) == {"scan0": 600, "scan1": 300}


def test_renumbered_labelme_files_without_images_are_rejected(tmp_path):
    (tmp_path / "json").mkdir()
    write_labelme(tmp_path / "json", [[("mass", LESION)]] * 2, lambda index: f"scan{1 - index}.png")
    data = write_pairs(tmp_path / "data", 2)
    for arguments in ((data, tmp_path / "json"), (tmp_path / "json", data / "masks")):
        assert "but its `imagePath`" in get_cli_error("score", *arguments, "--out", tmp_path / "out")


def test_mask_is_not_paired_with_namesake_in_another_directory(tmp_path):
    for patient in ("a", "b"):
        write_pairs(tmp_path / patient, 2, "{}.png", "{}_mask.png")
    (tmp_path / "a/scan1.png").unlink()
    (tmp_path / "b/scan1_mask.png").unlink()
    with pytest.raises(InputError, match="is a mask without an image"):
        load_dataset(tmp_path)


def test_highest_cvat_layer_wins(tmp_path):
    shapes = [
        [("benign", LESION), ("background", FULL_IMAGE)],
        [("background", HOLE), ("benign", LESION)],
        [("malignant", HOLE), ("benign", (0, 0, 35, 60))],
    ]
    z_orders = {FULL_IMAGE: -1, LESION: 0, HOLE: 1, (0, 0, 35, 60): 2}
    write_cvat(write_scans(tmp_path, 3), shapes, lambda _, box: f'z_order="{z_orders[box]}"')
    masks = load_ground_truth_masks(tmp_path, ["benign", "malignant"])
    assert np.array_equal(masks["scan0"], to_mask(LESION))
    assert np.array_equal(masks["scan1"], to_mask(LESION) - to_mask(HOLE))
    assert np.array_equal(masks["scan2"], to_mask((0, 0, 35, 60)) + 2 * to_mask((35, 15, 40, 25)))


@pytest.mark.parametrize("has_originals", [False, True])
def test_labelme_converter_directories_load(tmp_path, has_originals):
    for index, name in enumerate(LABELS):
        directory, labels = tmp_path / f"scan{index}_json", Image.fromarray(to_mask(LESION))
        labels.putpalette([0, 0, 0, 128, 0, 0])
        save_image(directory / "label.png", labels)
        for file_name in ("img.png", "label_viz.png"):
            save_image(directory / file_name, make_speckle(index))
        (directory / "label_names.txt").write_text(f"_background_\n{name}\n")
    if has_originals:
        write_labelme(write_scans(tmp_path, 2), [[("malignant", LESION)], [("benign", LESION)]])
    assert list(get_areas(tmp_path).values()) == [600, 600]
    assert [case.label for case in sorted(load_dataset(tmp_path).cases, key=lambda case: case.image)] == LABELS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("via.csv", "filename,region_shape_attributes\nscan0.png,{}\nscan0.png,{ }", "VGG Image Annotator.*COCO"),
        ("via.json", '{"scan0.png9": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator.*COCO"),
        ("scan0.png.json", '{"objects": [{"geometryType": "polygon"}]}', "Supervisely.*COCO"),
        ("scan0.xml", "<annotation><object><bndbox></bndbox></object></annotation>", "Boxes are not contours"),
        ("tasks.json", '[{"image": "scan0.png", "annotation_id": 1}]', "JSON-MIN"),
        ("nested.json", "[" * 200_000 + "]" * 200_000, "nested too deeply"),
    ],
    ids=["via csv", "via json", "supervisely", "voc boxes", "json-min", "nested"],
)
def test_unsupported_format_is_named(tmp_path, name, content, expected):
    (write_scans(tmp_path, 1) / name).write_text(content)
    with pytest.raises(InputError, match=expected):
        load_dataset(tmp_path)


@pytest.mark.parametrize("period", [1, 2])
def test_probability_map_with_checkerboard_is_scored(tmp_path, period):
    y, x = np.mgrid[:120, :160]
    logits = 6 * (1 - np.hypot((x - 70) / 22, (y - 50) / 15))
    probabilities = 255 / (1 + np.exp(-logits - 0.12 * (-1) ** (x // period + y // period)))
    save_image(tmp_path / "data/a.png", make_speckle(0, x.shape))
    save_image(tmp_path / "data/a_mask.png", logits > 0)
    save_image(tmp_path / "maps/a.jpg", np.rint(probabilities).astype(np.uint8), quality=95)
    run_cli("score", tmp_path / "data", tmp_path / "maps", "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["dice"] > 0.95


def test_tissue_cropped_to_lesion_is_not_a_mask(tmp_path):
    cropped = cv2.circle(np.zeros((240, 320), np.uint8), (150, 100), 30, 1, -1) * make_speckle(0, (240, 320))
    save_image(write_scans(tmp_path, 1) / "scan0_mask.png", cropped)
    with pytest.raises(InputError, match="shows tissue"):
        load_ground_truth_masks(tmp_path)
