import json

import pytest

from bus_seg import InputError
from bus_seg.abus.score import froc
from tests.support import get_cli_error, read_csv, read_summary, run_cli

BOX_COLUMNS, BOX, OTHER_BOX = "i0,j0,k0,i1,j1,k1", "0,0,0,5,5,5", "9,9,9,14,14,14"


def score_rows(root, truth_rows, detection_rows, processed_files=None, **options):
    """Score two tables. `processed_files` has the file of each volume in a volumes.csv of `detect`, by id."""
    (root / "truth.csv").write_text("\n".join([f"volume,{BOX_COLUMNS}", *truth_rows]))
    (root / "detections.csv").write_text("\n".join([f"id,{BOX_COLUMNS},probability", *detection_rows]))
    if processed_files:
        rows = [f"{volume_id},{root / file},20,0" for volume_id, file in processed_files.items()]
        (root / "volumes.csv").write_text("\n".join(["id,file,slices,found", *rows]))
    return froc(root / "truth.csv", root / "detections.csv", root / "scores", **options)


def test_tdsc_tables_are_read_and_listed_volumes_count(tmp_path):
    truth, detections = tmp_path / "bbx_labels.csv", tmp_path / "found.csv"
    truth.write_text("id,c_x,c_y,c_z,len_x,len_y,len_z\n7,20,50,90,10,20,30\n8,20,50,90,10,20,30")
    rows = ["7,20,50,90,10,20,30,0.6", "8,90,50,20,30,20,10,0.9", "8,20,50,90,10,20,30,0.5"]
    detections.write_text("\n".join(["public_id,coordX,coordY,coordZ,x_length,y_length,z_length,probability", *rows]))
    assert froc(truth, detections, tmp_path / "two", "tdsc")["mean_sensitivity"] == pytest.approx(5 / 7)
    run_cli("froc", truth, detections, "--out", tmp_path / "four", "--rule", "tdsc", "--volumes", "9,10")
    assert read_summary(tmp_path / "four")["mean_sensitivity"] == pytest.approx(6 / 7)
    detections.write_text(detections.read_text().replace("0.9", "90"))
    assert "from 0 to 1, got probability=90" in get_cli_error("froc", truth, detections, "--out", tmp_path / "bad")


@pytest.mark.parametrize(
    ("rows", "processed_files"),
    [([f"v2,{BOX},0.8"], None), (["v2,,,,,,,"], None), ([], {"v1": "v1.nrrd", "v2": "v2.nrrd"})],
)
def test_volume_missing_from_ground_truth_must_be_listed(tmp_path, rows, processed_files):
    tables = [f"v1,{BOX}"], [f"v1,{BOX},0.9", *rows], processed_files
    with pytest.raises(InputError, match=r"'v2'.*lesion-free or unannotated.*--volumes"):
        score_rows(tmp_path, *tables)
    assert not (tmp_path / "scores/summary.json").exists()
    volumes = tmp_path / "volumes.csv" if processed_files else "V02"
    assert score_rows(tmp_path, *tables, volumes=volumes)["n_volumes"] == 2


def test_volume_that_detect_did_not_process_must_be_listed(tmp_path):
    tables = [f"v1,{BOX}", f"v2,{BOX}"], [f"v1,{BOX},0.9"], {"v1": "v1.nrrd"}
    with pytest.raises(InputError, match="'v2', that `detect` did not process"):
        score_rows(tmp_path, *tables)
    assert score_rows(tmp_path, *tables, volumes="v2")["mean_sensitivity"] == 0.5


def test_volumes_with_one_name_are_matched_by_directory(tmp_path):
    truth_rows = [f"siteA/v1.nrrd,{BOX}", f"siteB/v1.nrrd,{OTHER_BOX}"]
    by_path = [f"D:\\scans\\siteA\\v1.nrrd,{BOX},0.9", f"siteB/v1.nrrd,{OTHER_BOX},0.9"]
    assert score_rows(tmp_path, truth_rows, by_path)["mean_sensitivity"] == 1
    with pytest.raises(InputError, match="both match the volume 'v1'"):
        score_rows(tmp_path, truth_rows[:1], by_path)
    by_id, files = [f"v1,{OTHER_BOX},0.9", f"v1_2,{BOX},0.9"], {"v1": "siteB/v1.nrrd", "v1_2": "siteA/v1.nrrd"}
    assert score_rows(tmp_path, truth_rows, by_id, files)["mean_sensitivity"] == 1


def test_scores_of_other_volumes_are_not_replaced(tmp_path):
    score_rows(tmp_path, [f"a1,{BOX}"], [])
    with pytest.raises(InputError, match="scores of other data"):
        score_rows(tmp_path, [f"b1,{BOX}"], [])
    assert read_csv(tmp_path / "scores/cases.csv")["id"].tolist() == ["a1"]


def test_detections_are_not_ground_truth(tmp_path):
    (table := tmp_path / "detections.csv").write_text(f"id,probability,found,{BOX_COLUMNS}\nv1,0.9,True,{BOX}")
    with pytest.raises(InputError, match="is not ground truth"):
        froc(table, table, tmp_path / "scores")


def test_report_keeps_threshold_of_zero(tmp_path):
    score_rows(tmp_path, [f"v1,{BOX}"], [f"v1,{BOX},0.9"])
    (tmp_path / "scores/summary.json").write_text(json.dumps(read_summary(tmp_path / "scores") | {"threshold": 0.0}))
    run_cli("report", tmp_path / "scores", "--out", tmp_path / "report")
    assert read_csv(tmp_path / "report/tables/volumes.csv").set_index("Measure")["Value"]["Threshold"] == 0
