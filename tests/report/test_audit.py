import cv2
import pytest

from bus_seg.datasets.audit import UNANNOTATED, Audit, compute_mask_agreement
from tests.support import make_box_mask, make_speckle, read_csv, run_cli, save_image, write_busi, write_uclm


def test_audit_lists_all_problems_in_one_pass(tmp_path):
    busi = write_busi(tmp_path / "data/a")
    write_uclm(tmp_path / "data/b")
    (busi / "benign/benign (2).png").write_bytes(b"")
    (busi / "benign/benign (3)_mask.png").unlink()
    save_image(busi / "benign/benign (4)_mask.png", make_box_mask(shape=(50, 50)))
    save_image(busi / "malignant/malignant (1).png", make_speckle(1))
    save_image(busi / "malignant/malignant (2)_mask.png", make_box_mask() | make_box_mask(70, 50, 72, 52))
    save_image(busi / "malignant/malignant (3)_mask.png", make_box_mask(value=0))
    run_cli("audit", tmp_path / "data", "--out", tmp_path / "out")
    page = (tmp_path / "out/index.html").read_text()
    for expected in (
        "benign (2).png: is not a readable",
        "such as benign (3).png, are not annotated",
        "the mask is 50 x 50",
        "of 437",
    ):
        assert expected in page
    findings = {
        (finding.kind.split()[-1], finding.detail)
        for finding in Audit.from_directories([tmp_path / "data"]).list_findings()
    }
    assert findings >= {
        ("labels", "benign (1) [benign], malignant (1) [malignant]"),
        ("patients", "CHCO_000 [benign], CHVI_000 [benign]"),
        ("lesion", "malignant (2)"),
        (UNANNOTATED.split()[-1], "malignant (3)"),
        ("fit", "HESN_000"),
    }
    cases = read_csv(tmp_path / "out/cases.csv").set_index("id")
    assert cases.loc["CHVI_001", ["patient", "group", "label"]].tolist() == ["CHVI", "uclm/CHCO_000", "malignant"]
    assert page.count("<img") == 4


def test_masks_of_duplicates_are_compared_after_alignment(tmp_path):
    image = make_speckle(0, (200, 240))
    save_image(tmp_path / "a.png", image)
    save_image(tmp_path / "a_mask.png", make_box_mask(80, 60, 160, 140, image.shape))
    for name, array in (("b", image), ("b_mask", make_box_mask(80, 60, 140, 140, image.shape))):
        save_image(tmp_path / f"{name}.png", cv2.resize(array[20:, 30:], None, fx=1.4, fy=1.4))
    (members,) = Audit.from_directories([tmp_path]).duplicate_sets
    assert compute_mask_agreement(members) == pytest.approx([2 * 60 / (80 + 60)], abs=0.01)
