"""Files whose content contradicts their name, or that a naive reader would misread."""

import cv2
import numpy as np
import pydicom
import pytest
from pydicom.uid import MPEG4HP41, DeflatedExplicitVRLittleEndian

from bus_seg import InputError
from bus_seg.datasets import load_dataset
from bus_seg.io.scans import open_scan, read_single_frame
from bus_seg.io.volumes import read_header
from tests.support import (
    get_cli_error,
    load_ground_truth_masks,
    make_box_mask,
    make_dicom,
    make_dicom_region,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_pairs,
)

RING = make_box_mask() - make_box_mask(21, 11, 49, 29)


def make_dataset(**tags):
    data = pydicom.Dataset()
    data.update(tags)
    return data


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (make_speckle(9), "is no mask"),
        (np.maximum(make_speckle(9)[..., None], RING[..., None] * np.array([1, 0, 0], np.uint8)), "is no mask"),
        (255 - make_box_mask(), "black on white"),
        (RING, "a thin contour"),
        (make_box_mask(5, 5, 6, 6), "a few stray pixels"),
    ],
    ids=["scan", "overlay", "inverted", "ring", "stray"],
)
def test_invalid_mask_is_rejected_and_audited(tmp_path, mask, cause):
    save_image(write_pairs(tmp_path / "data") / "masks/scan1.png", mask)
    with pytest.raises(InputError, match=rf"scan1\.png: .*{cause}"):
        load_ground_truth_masks(tmp_path / "data")
    run_cli("audit", tmp_path / "data", "--out", tmp_path / "audit")
    assert cause in (tmp_path / "audit/index.html").read_text()


def test_isolated_pixel_in_normal_mask_is_dropped(tmp_path):
    save_image(tmp_path / "normal/a.png", make_speckle(0))
    save_image(tmp_path / "normal/a_mask.png", make_box_mask(5, 5, 6, 6))
    assert not load_ground_truth_masks(tmp_path)["a"].any()


def test_scans_as_predictions_are_rejected(tmp_path):
    data = write_pairs(tmp_path / "data")
    assert "is no mask" in get_cli_error("score", data, data / "images", "--out", tmp_path / "out")


def test_probability_maps_use_one_threshold(tmp_path):
    soft = cv2.GaussianBlur(make_box_mask(), (0, 0), 3)
    for name, mask, peak in (
        ("confident", make_box_mask(), 1),
        ("faint", make_box_mask(), 0.2),
        ("normal", make_box_mask(value=0), 0.2),
    ):
        save_image(tmp_path / f"data/{name}.png", make_speckle(len(name) + int(peak)))
        save_image(tmp_path / f"data/{name}_mask.png", mask)
        save_image(tmp_path / f"maps/{name}.png", (soft * peak).astype(np.uint8))
    run_cli("score", tmp_path / "data", tmp_path / "maps", "--out", tmp_path / "out")
    scores = read_csv(tmp_path / "out/cases.csv").set_index("id")["dice"]
    assert (scores["faint"], read_summary(tmp_path / "out")["normal_fp_rate"]) == (0, 0)
    assert scores["confident"] > 0.95


def test_predict_selects_scans_by_content(run, tmp_path):
    for name, image in (
        ("left", make_speckle(0)),
        ("left_lesion", make_speckle(1)),
        ("left_mask", make_box_mask()),
        ("x", make_box_mask()),
    ):
        save_image(tmp_path / f"in/{name}.png", image)
    run_cli("predict", run, tmp_path / "in", "--out", tmp_path / "out")
    assert sorted(read_csv(tmp_path / "out/images.csv")["id"]) == ["left", "left_lesion"]


def test_every_file_of_a_dataset_is_used_or_counted(tmp_path):
    write_pairs(tmp_path)
    write_pairs(tmp_path.joinpath(*"abcdefghijkl"), 1, "deep{}.png", "deep{}_mask.png")
    for name in ("clip.mp4", "rest.zip", "notes.docx"):
        (tmp_path / name).write_bytes(b"x")
    dataset = load_dataset(tmp_path)
    assert len(dataset.cases) == 4
    reasons = {path.name: reason for path, reason in dataset.excluded_files.items()}
    assert reasons == {"clip.mp4": "clips", "rest.zip": "archives, which need unpacking", "notes.docx": "other files"}


def test_outliers_do_not_change_inferred_bit_depth(tmp_path):
    deep = make_speckle(0).astype(np.uint16) << 4
    deep[:2, :2] = 65535
    assert np.array_equal(read_single_frame(save_image(tmp_path / "a.png", deep))[0][2:], make_speckle(0)[2:])


def test_bit_depth_of_palette_image_comes_from_palette(tmp_path):
    dark = make_speckle(0) // 5
    data = make_dicom(dark, "PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        data.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        data.add_new(f"{colour}PaletteColorLookupTableData", "OW", (np.arange(256, dtype="<u2") * 257).tobytes())
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(read_single_frame(tmp_path / "a.dcm")[0], dark)


@pytest.mark.parametrize(
    ("last_column", "tags", "spacing", "reason"),
    [
        (79, {}, (0.2, 0.1), ""),
        (159, {}, None, "larger than the image"),
        (79, {"PixelAspectRatio": [2, 1]}, (0.2, 0.1), ""),
        (79, {"PixelAspectRatio": [1, 2]}, None, "Pixel Aspect Ratio"),
        (79, {"PixelSpacing": [0.3, 0.3]}, None, "different spacings"),
    ],
)
def test_contradictory_calibration_gives_no_spacing(tmp_path, last_column, tags, spacing, reason):
    data, calibrated = make_dicom(make_speckle(0)), make_dicom_region(0.01, 0.02)
    calibrated.RegionLocationMaxX1 = last_column
    data.update({"SequenceOfUltrasoundRegions": [calibrated], **tags})
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    calibration = open_scan(tmp_path / "a.dcm").calibration
    assert (calibration.spacing, bool(calibration.problem)) == (spacing, bool(reason))
    assert reason in calibration.problem


def test_enhanced_volume_spacing_comes_from_positions(tmp_path):
    data = make_dicom(np.stack([make_speckle(n) for n in range(4)]))
    measures = make_dataset(PixelSpacing=[0.1, 0.2], SliceThickness=2)
    data.SharedFunctionalGroupsSequence = [make_dataset(PixelMeasuresSequence=[measures])]
    data.PerFrameFunctionalGroupsSequence = [
        make_dataset(PlanePositionVolumeSequence=[make_dataset(ImagePositionVolume=[0, 0, 0.5 * n])]) for n in range(4)
    ]
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert read_header(tmp_path / "a.dcm").spacing == (0.5, 0.1, 0.2)


def test_deflated_dicom_is_read_and_mpeg_dicom_is_rejected(tmp_path):
    data = make_dicom(make_speckle(0))
    data.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(read_single_frame(tmp_path / "a.dcm")[0], make_speckle(0))
    data.file_meta.TransferSyntaxUID, data.PixelData = MPEG4HP41, pydicom.encaps.encapsulate([b"video!"])
    data.save_as(tmp_path / "b.dcm", enforce_file_format=True)
    with pytest.raises(InputError, match="Export the clip as MP4"):
        read_single_frame(tmp_path / "b.dcm")


def test_mask_over_component_limit_is_rejected(tmp_path):
    dots = np.zeros((540, 540), np.uint8)
    dots[::2, ::2] = 255
    save_image(tmp_path / "a.png", make_speckle(0, dots.shape))
    save_image(tmp_path / "a_mask.png", dots)
    with pytest.raises(InputError, match=r"72,900 .*, over the limit"):
        load_ground_truth_masks(tmp_path)


def test_volume_ids_that_differ_in_case_are_one_volume(tmp_path):
    columns, edges = "volume,i0,j0,k0,i1,j1,k1", "0,0,0,5,5,5"
    (tmp_path / "mask.csv").write_text("\n".join([columns, *(f"v{n},{edges}" for n in (1, 2, 3))]))
    (tmp_path / "detections.csv").write_text(f"{columns},probability\nv1,{edges},0.9\nV2,{edges},0.8")
    run_cli("froc", tmp_path / "mask.csv", tmp_path / "detections.csv", "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/cases.csv")["id"].tolist() == ["v1", "v2", "v3"]
    assert read_csv(tmp_path / "out/curve.csv")["sensitivity"].max() == pytest.approx(2 / 3, abs=1e-4)


def test_the_audit_lists_every_mask_without_an_image(tmp_path):
    write_pairs(tmp_path / "data", 4)
    for n in (0, 1):
        (tmp_path / f"data/images/scan{n}.png").unlink()
    run_cli("audit", tmp_path / "data", "--out", tmp_path / "audit")
    assert (tmp_path / "audit/index.html").read_text().count("is a mask without an image") == 2
