import json
import shutil

import numpy as np
import pytest

from bus_seg.inference.score import score
from tests.support import get_cli_error, make_box_mask, read_csv, read_summary, run_cli, save_image, write_busi


def test_mask_directories_are_paired_by_stem(tmp_path):
    for name, ground_truth, predicted in (
        ("a (1)", make_box_mask(), make_box_mask(x1=35, value=1)),
        ("b", make_box_mask(), make_box_mask(value=0)),
        ("c", make_box_mask(value=0), make_box_mask()),
    ):
        save_image(tmp_path / f"truth/{name}_mask.png", ground_truth)
        save_image(tmp_path / f"tool/{name}.png", predicted)
    run_cli("score", tmp_path / "truth", tmp_path / "tool", "--out", tmp_path / "out")
    expected = {"dice": 1 / 3, "iou": 0.25, "n_lesion": 2, "n_normal": 1, "normal_fp_rate": 1, "map50": None}
    assert expected.items() <= read_summary(tmp_path / "out").items()
    assert read_csv(tmp_path / "out/cases.csv")["dice"].tolist() == pytest.approx([2 / 3, 0, np.nan], nan_ok=True)


def test_missing_or_resized_prediction_is_an_error(tmp_path):
    dataset = write_busi(tmp_path / "busi", 1)
    tool = shutil.copytree(dataset, tmp_path / "tool", ignore=shutil.ignore_patterns("*).png"))
    command = ["score", dataset, tool, "--out", tmp_path / "out"]
    run_cli(*command)
    assert read_summary(tmp_path / "out")["dice"] == 1
    save_image(tool / "benign/benign (1)_mask.png", make_box_mask(shape=(64, 64)))
    assert "the mask is 64 x 64 but its image is 80 x 60" in get_cli_error(*command)
    (tool / "benign/benign (1)_mask.png").unlink()
    assert "no prediction for 'benign (1)'" in get_cli_error(*command)


def test_score_reproduces_the_runs_test_rows(run, phantoms, tmp_path):
    run_cli("predict", run, phantoms / "images", "--out", tmp_path / "masks")
    run_cli("score", phantoms, tmp_path / "masks", "--split", run / "split.csv", "--out", tmp_path / "out")
    actual, expected = read_csv(tmp_path / "out/cases.csv"), read_csv(run / "cases.csv").query("split == 'test'")
    assert actual["id"].tolist() == expected["id"].tolist()
    assert actual["dice"].tolist() == pytest.approx(expected["dice"].tolist(), abs=1e-3, nan_ok=True)
    shutil.copytree(tmp_path / "masks", tmp_path / "only", ignore=shutil.ignore_patterns("*.csv", "overlays", ".*"))
    assert "swap the two" in get_cli_error("score", tmp_path / "only", phantoms / "masks", "--out", tmp_path / "out")


def test_jpeg_probability_maps_with_a_checkerboard_are_scored(tmp_path):
    y, x = np.indices((240, 320))
    for index in range(4):
        distance = np.hypot((x - 120 - 20 * index) / 60, (y - 110) / 40)
        probabilities = 1 / (1 + np.exp(6 * (distance - 1) - 0.12 * (-1) ** (x + y)))
        save_image(tmp_path / f"truth/{index}_mask.png", np.uint8(255) * (distance < 1))
        save_image(tmp_path / f"maps/{index}.jpg", np.rint(255 * probabilities).astype(np.uint8), quality=95)
    run_cli("score", tmp_path / "truth", tmp_path / "maps", "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["dice"] > 0.98


def test_prediction_beside_a_mask_without_images_is_not_ground_truth(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"truth/{name}-mask.png", make_box_mask())
        save_image(tmp_path / f"truth/{name}-pred.png", make_box_mask(x1=35, y1=50))
        save_image(tmp_path / f"tool/{name}.png", make_box_mask(x1=35, y1=50))
    run_cli("score", tmp_path / "truth", tmp_path / "tool", "--out", tmp_path / "out")
    assert {"dice": 0.5, "n_lesion": 2}.items() <= read_summary(tmp_path / "out").items()


@pytest.mark.parametrize(("empty_is_normal", "normal_count"), [(None, 0), (True, 1)])
def test_coco_image_without_a_shape_is_normal_only_on_request(tmp_path, empty_is_normal, normal_count):
    coco = {
        "images": [{"id": n, "file_name": f"{name}.png", "height": 60, "width": 80} for n, name in enumerate("ab")],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "segmentation": [[20, 10, 50, 10, 50, 30, 20, 30]]}],
        "categories": [{"id": 1, "name": "lesion"}],
    }
    for name in "ab":
        save_image(tmp_path / f"tool/{name}.png", make_box_mask())
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth/instances.json").write_text(json.dumps(coco))
    score(tmp_path / "truth", tmp_path / "tool", tmp_path / "out", empty_is_normal=empty_is_normal)
    expected = {"dice": 1, "n_lesion": 1, "n_normal": normal_count, "n_not_outlined": 1 - normal_count}
    assert expected.items() <= read_summary(tmp_path / "out")["datasets"]["truth"].items()
