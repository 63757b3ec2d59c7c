import pandas as pd

from bus_seg.report.build import write_report
from tests.support import read_csv, run_cli

BOX = "i0,j0,k0,i1,j1,k1"


def test_froc_by_birads_category_and_for_malignant_lesions(tmp_path):
    """In four volumes, one false positive outranks the second lesion, and three outrank the third."""
    hits = ["v0,0,0,0,5,5,5,0.9", "v1,0,0,0,5,5,5,0.7", "v2,0,0,0,5,5,5,0.3"]
    false_positives = [
        f"v3,{corner},20,20,{corner + 5},25,25,{score}" for corner, score in ((20, 0.8), (30, 0.6), (40, 0.5))
    ]
    (tmp_path / "truth.csv").write_text("\n".join([f"volume,{BOX}", *(f"v{index},0,0,0,5,5,5" for index in range(4))]))
    (tmp_path / "boxes.csv").write_text("\n".join([f"volume,{BOX},probability", *hits, *false_positives]))
    run_cli("froc", tmp_path / "truth.csv", tmp_path / "boxes.csv", "--out", tmp_path / "scores")
    assert not list(tmp_path.glob("scores/figures/froc_*"))

    lesions = pd.read_csv(tmp_path / "scores/lesions.csv")
    categories = {"birads": ["5", "4a", "3", "2"], "pathology": ["malignant", "benign", "malignant", ""]}
    lesions.assign(**categories).to_csv(tmp_path / "scores/lesions.csv", index=False)
    write_report([tmp_path / "scores"], tmp_path / "report")
    table = read_csv(tmp_path / "report/tables/froc_categories.csv").set_index("Kind")
    assert table[["Lesions", "0.125", "0.25", "0.5", "1"]].T.to_dict("list") == {
        "2": [1, 0, 0, 0, 0],
        "3": [1, 0, 0, 0, 1],
        "4/5": [2, 0.5, 1, 1, 1],
        "benign": [1, 0, 1, 1, 1],
        "malignant": [2, 0.5, 0.5, 0.5, 1],
    }
    assert {path.stem for path in tmp_path.glob("report/figures/*.pdf")} == {"froc", "froc_birads", "froc_malignant"}
