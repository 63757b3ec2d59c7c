"""What `predict` and `convert` write loads again with the same patients, spacing, labels and masks."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import pytest

from bus_seg import InputError, Predictor, load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.manifest import SpacingError
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.scan_metadata import describe_scans
from bus_seg.datasets.splits import Split
from bus_seg.io.tables import write_table
from tests.datasets.layouts import partition, write_case, write_site
from tests.support import (
    compute_dice,
    make_box_mask,
    make_dicom_region,
    make_speckle,
    run_cli,
    save_dicom,
    save_image,
    write_busi,
    write_uclm,
)

PREDICTION_FORMATS = ["png", "labelme", "coco", "nifti", "nrrd", "dicom-seg"]
CONVERSION_FORMATS = ["nnunet", "ultralytics", *PREDICTION_FORMATS[1:]]
PATIENT_SOURCES = ["column", "directory", "file name", "header"]
PATIENT_COUNT = 7


@dataclass
class Expected:
    """The known values of one generated image."""

    patient: int
    image: np.ndarray
    mask: np.ndarray
    label: str | None
    spacing: tuple[float, float] | None


def write_random_dataset(root, generator, patient_source):
    """Write a dataset in a random layout, and return its `Expected` records by the bytes of their pixels."""
    first_number = int(generator.choice([1, 1995, 4471000]))
    label_source = generator.choice(["directory", "column", "none"])
    has_spacing, has_mask_directory = generator.random(2) < (0.7, 0.5)
    records, rows = {}, []
    for patient in range(PATIENT_COUNT):
        for view in range(generator.integers(1, 4)):
            mask = np.zeros((60, 80), np.uint8)
            is_normal = view == 2
            if not is_normal:
                centre, radii = generator.integers((25, 22), (55, 38)).tolist(), generator.integers(9, 18, 2).tolist()
                cv2.ellipse(mask, centre, radii, 0, 0, 360, 1, -1)
                cv2.circle(mask, centre, 3 * (generator.random() < 0.3), int(generator.random() < 0.5), -1)
            image = make_speckle(generator.integers(2**31)) // (1 + 4 * mask)
            label = (
                None if label_source == "none" else "normal" if is_normal else generator.choice(["benign", "malignant"])
            )
            spacing = tuple(generator.integers(5, 20, 2) / 100) if has_spacing else None
            number = str(first_number + patient).zfill(generator.choice([1, 9]))
            directory = (
                root / (label if label_source == "directory" else "") / (number * (patient_source == "directory"))
            )
            stem = {"directory": f"view{view}", "file name": f"patient{number}_{view}"}.get(
                patient_source, f"s{len(rows)}"
            )
            path = directory / ("images" * int(has_mask_directory)) / f"{stem}.png"
            row = {"label": label} if label_source == "column" else {}
            if patient_source == "header":
                regions = [make_dicom_region(spacing[1] / 10, spacing[0] / 10)] if spacing else []
                save_dicom(
                    path := path.with_suffix(".dcm"), image, PatientID=number, SequenceOfUltrasoundRegions=regions
                )
                row["patient"] = f"pseudonym{len(rows)}"
            else:
                save_image(path, image)
                row |= {"spacing_y": spacing[0], "spacing_x": spacing[1]} if spacing else {}
                row |= {"Patient ID": number} if patient_source == "column" else {}
            save_image(directory / (f"masks/{stem}.png" if has_mask_directory else f"{stem}_mask.png"), mask * 255)
            rows.append({"image": path.relative_to(root).as_posix(), **row})
            records[image.tobytes()] = Expected(patient, image, mask, label, spacing)
    if len(rows[0]) > 1:
        write_table(root / generator.choice(["manifest.csv", "study.csv"]), rows)
    return records


def check_dataset(root, records, **options):
    """Assert that `root` has the recorded patients, labels and spacing, and return each sample with its record."""
    samples = read_samples(load_dataset(root, **options), annotated_only=False)
    expected = [records[sample.image().tobytes()] for sample in samples]
    indices = range(len(records))
    assert partition(indices, find_groups(samples).names) == partition(indices, [record.patient for record in expected])
    for sample, record in zip(samples, expected, strict=True):
        assert sample.case.label == record.label
        assert sample.case.spacing == (record.spacing and pytest.approx(record.spacing))
    return list(zip(samples, expected, strict=True))


def check_split(roots, records, seed, **options):
    cohort = Cohort.from_datasets([load_dataset(root, **options) for root in roots], Split(own=False), seed)
    members = zip(cohort.samples, cohort.subsets, strict=True)
    placements = {
        (records[sample.image().tobytes()].patient, subset) for sample, subset in members if subset != "unused"
    }
    assert len(placements) == len({patient for patient, _ in placements})


def check_random_round_trip(run, root, seed):
    generator = np.random.default_rng(seed)
    source, converted, predicted = root / "source", root / "converted", root / "predicted"
    records = write_random_dataset(source, generator, PATIENT_SOURCES[seed % len(PATIENT_SOURCES)])
    conversion_format = CONVERSION_FORMATS[seed % len(CONVERSION_FORMATS)]
    run_cli("convert", source, "--to", conversion_format, "--out", converted)
    for directory in (source, converted):
        for sample, record in check_dataset(directory, records):
            assert np.array_equal(sample.mask(), record.mask)
        check_split([directory], records, seed)

    prediction_format = PREDICTION_FORMATS[seed % len(PREDICTION_FORMATS)]
    scans = (source, converted)[generator.integers(2)]
    run_cli("predict", run, scans, "--format", prediction_format, "--out", predicted)
    predictor, lesion_count = Predictor.load(run), 0
    for sample, record in check_dataset(predicted, records, accept_predictions=True):
        expected = predictor(record.image).mask
        if not expected.any():
            assert not sample.has_lesion
        else:
            assert compute_dice(sample.mask(), expected) >= (0.98 if prediction_format in ("coco", "labelme") else 1)
            lesion_count += 1
    assert lesion_count >= PATIENT_COUNT
    check_split([predicted], records, seed, accept_predictions=True)


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_keep_patients_and_masks(run, tmp_path, seed):
    check_random_round_trip(run, tmp_path, seed)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(8, 84))
def test_more_random_layouts_keep_patients_and_masks(run, tmp_path, seed):
    check_random_round_trip(run, tmp_path, seed)


def test_corrected_predictions_share_patients_with_their_source_and_name_none(run, tmp_path):
    site = write_site(tmp_path / "site", 0, ["HOSP_17", "HOSP_17", "HOSP_18"])
    run_cli("predict", run, site, "--format", "labelme", "--out", review := tmp_path / "review")
    assert "hosp_" not in (review / "bus_seg_manifest.csv").read_text().lower()
    for path in review.glob("s*.json"):
        shape = {"label": "lesion", "shape_type": "polygon", "points": [[5, 5], [40, 5], [40, 30]]}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"shapes": [shape]}))
    later = write_site(tmp_path / "later", 9, ["hosp 018"])
    samples = [sample for root in (review, later) for sample in read_samples(load_dataset(root))]
    assert find_groups(samples).names == ["review/s0", "review/s0", "review/s2", "review/s2"]
    for path in review.glob("s1.*"):
        path.rename(path.with_stem("renamed"))
    (review / "renamed.json").write_text((review / "renamed.json").read_text().replace("s1.png", "renamed.png"))
    with pytest.raises(InputError, match=r"lists 's1', which is missing, and renamed\.png has no row"):
        load_dataset(review)


def test_a_manifest_describes_clips_and_individually_named_files(tmp_path):
    site = write_site(tmp_path / "spacing study", 0, ["a", "b"], spacing="0.1")
    (clip := site / "images/loop.mp4").touch()
    (site / "manifest.csv").write_text((site / "manifest.csv").read_text() + "loop.mp4,a,0.2\n")
    assert len(load_dataset(site)) == 2
    for directories in ([site], [site / "images"], []):
        cases = describe_scans([clip, site / "images/s1.png"], directories).cases.values()
        assert [(case.patient, case.spacing) for case in cases] == [("a", (0.2, 0.2)), ("b", (0.1, 0.1))]
    (site / "manifest.csv").write_text("image,spacing\nloop.mp4,80")
    with pytest.raises(SpacingError, match="row 2: the spacing must be in millimetres"):
        describe_scans([clip], [site])
    assert describe_scans([clip], [site], with_spacing=False).cases[clip].spacing is None


def test_directories_named_one_by_one_are_patients(tmp_path):
    directories = [tmp_path / name for name in ("Abel", "Brandt", "Castro")]
    for index, directory in enumerate(directories):
        write_case(directory / "scan", index)
    paths = [directory / "scan.png" for directory in directories]
    for named in (directories, []):
        assert [case.patient for case in describe_scans(paths, named).cases.values()] == ["Abel", "Brandt", "Castro"]


@pytest.mark.parametrize("tool", CONVERSION_FORMATS)
def test_conversion_keeps_several_classes(tmp_path, tool):
    labels = make_box_mask(value=1) + make_box_mask(20, 40, 50, 55, value=2)
    for index in range(3):
        save_image(tmp_path / f"source/scan{index}.png", make_speckle(index))
        save_image(tmp_path / f"source/scan{index}_mask.png", labels)
    (tmp_path / "source/classes.csv").write_text("value,name\n1,mass\n2,shadow")
    run_cli("convert", tmp_path / "source", "--to", tool, "--out", tmp_path / "out")
    dataset = load_dataset(tmp_path / "out")
    assert dataset.classes == ("mass", "shadow")
    assert np.array_equal(read_samples(dataset)[0].mask(dataset.classes), labels)


def test_a_subdirectory_of_a_public_dataset_keeps_its_patients_and_labels(tmp_path):
    uclm = write_uclm(tmp_path / "uclm", ["ALWI"]) / "images/ALWI_001.png"
    busi = write_busi(tmp_path / "busi", 1) / "benign/benign (1).png"
    for path, expected in ((uclm, ("ALWI", "malignant")), (busi, (None, "benign"))):
        for directories in ([path.parent], []):
            case = describe_scans([path], directories).cases[path]
            assert (case.patient, case.label) == expected
