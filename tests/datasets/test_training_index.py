"""Exclusion of training patients from later evaluation, and the privacy of the index."""

import hashlib
import io
from unittest import mock

import cv2
import numpy as np
import pytest

from bus_seg import InputError, load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.splits import Split
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.duplicates.search import find_pairs
from bus_seg.io.tables import write_table
from tests.datasets.layouts import write_case, write_site
from tests.support import make_box_mask, make_speckle, save_image, write_pairs, write_uclm

CHECKED, IMAGES_ONLY = {"images": True, "patients": True}, {"images": True, "patients": False}


def build_index(root):
    return TrainingIndex.from_samples(read_samples(load_dataset(root)))


def reload_index(index, directory):
    (directory / "seen.npz").write_bytes(index.to_bytes())
    return TrainingIndex.load(directory / "seen.npz")


def find_overlap(index, root, same_patients=True):
    """Return the ids of the excluded cases, and what was checked."""
    samples = read_samples(load_dataset(root))
    groups = find_groups(samples).names
    overlap = index.find_overlap(samples, groups, same_patients)
    return [
        sample.case.id for sample, group in zip(samples, groups, strict=True) if group in overlap.groups
    ], overlap.checked


def write_released_index(path, root, patients):
    """Write seen.npz as format 2 did or, without `patients`, as format 1 did."""
    signatures, salt = build_index(root).signatures, "ab" * 16
    digests = [hashlib.pbkdf2_hmac("sha256", f"/{text}".encode(), salt.encode(), 2000, 12).hex() for text in patients]
    entries = {"patients": np.array([f"{salt}:{digest}" for digest in digests])} if patients else {}
    np.savez(path, pixels=signatures.pixel_digests, features=signatures.features, version=1, **entries)
    return digests


def test_a_dicom_id_behind_a_pseudonym_is_recognised(tmp_path):
    for index, (name, patient) in enumerate([("old/a", 71), ("old/b", 72), ("new/c", 71), ("new/d", 73)]):
        write_case(tmp_path / name, index, PatientID=str(patient))
    write_table(tmp_path / "old/manifest.csv", [{"image": name, "patient": f"S{name}"} for name in "ab"])
    index = reload_index(build_index(tmp_path / "old"), tmp_path)
    assert find_overlap(index, tmp_path / "new") == (["c"], CHECKED)
    assert find_overlap(index, tmp_path / "new", False) == ([], CHECKED)
    with pytest.raises(InputError, match=r"new: 1 images, such as 'c'.*Are these the same people"):
        find_overlap(index, tmp_path / "new", None)


@pytest.mark.parametrize("columns", [{}, {"mrn": ["17", "99"]}, {"accession_number": ["A5", "A9"]}])
def test_any_column_and_padding_is_recognised(tmp_path, columns):
    index = build_index(write_site(tmp_path / "old", 0, ["0017", "0018"], accession=["A5", "A6"]))
    external = write_site(tmp_path / "new", 9, ["x", "y"] if columns else ["17", "19"], **columns)
    assert find_overlap(index, external)[0] == ["s0"]


@pytest.mark.parametrize("source", ["directory", "header"])
def test_an_external_set_of_one_patient_is_recognised(tmp_path, source):
    index = build_index(write_site(tmp_path / "old", 0, ["Quenby", "Rawle"]))
    root = tmp_path / ("Quenby" if source == "directory" else "new")
    for number in range(17):
        write_case(root / f"scan{number}", 50, **({"PatientID": "quenby"} if source == "header" else {}))
    assert len(find_overlap(index, root)[0]) == 17


def test_without_the_key_only_images_are_checked(tmp_path, monkeypatch):
    index = reload_index(build_index(write_site(tmp_path / "old", 0, ["17", "18"])), tmp_path)
    external = write_site(tmp_path / "new", 1, ["5", "17"])  # s0 is a copy
    assert find_overlap(index, external) == (["s0", "s1"], CHECKED)
    monkeypatch.setenv("BUS_SEG_KEY_FILE", str(key := tmp_path / "other/key"))
    assert find_overlap(index, external) == (["s0"], IMAGES_ONLY)
    assert not index.tokens & build_index(tmp_path / "old").tokens
    assert key.stat().st_mode & 0o777 == 0o600
    arrays = np.load(io.BytesIO(build_index(external).to_bytes()))
    assert not any(key.read_text() in str(array.tolist()) for array in arrays.values())


def test_a_format_2_index_matches_in_place_and_is_rewritten_without_its_digests(tmp_path):
    digests = write_released_index(tmp_path / "old.npz", write_pairs(tmp_path / "old"), ["0017", "ab12"])
    external = write_site(tmp_path / "new", 9, ["17", "AB 12", "19"])
    index = TrainingIndex.load(tmp_path / "old.npz")
    for version in (index, reload_index(index, tmp_path)):
        assert find_overlap(version, external) == (["s0", "s1"], CHECKED)
    text = str([array.tolist() for array in np.load(tmp_path / "seen.npz").values()])
    assert not any(digest in text for digest in digests)


def test_a_format_1_index_checks_images_only(tmp_path):
    write_released_index(tmp_path / "old.npz", write_pairs(tmp_path / "old", 1), [])
    index = TrainingIndex.load(tmp_path / "old.npz")
    assert find_overlap(index, write_site(tmp_path / "new", 0, ["1", "2"])) == (["s0"], IMAGES_ONLY)


def test_unknown_training_data_stays_recorded_after_fine_tuning(tmp_path):
    unchecked, root = {"images": False, "patients": False}, write_pairs(tmp_path / "data", 4)
    base = reload_index(TrainingIndex.from_samples([]), tmp_path)
    cohort = Cohort.from_datasets([load_dataset(root)], Split(), base_index=base)
    assert cohort.overlap_checked == unchecked
    index = reload_index(TrainingIndex.from_union([base, cohort.build_training_index()]), tmp_path)
    assert find_overlap(index, root)[1] == unchecked


def test_a_damaged_index_is_named(tmp_path):
    (tmp_path / "seen.npz").write_bytes(b"PK\x03\x04 truncated")
    with pytest.raises(InputError, match=r"seen\.npz: is damaged"):
        TrainingIndex.load(tmp_path / "seen.npz")


def test_a_compact_index_recognises_resized_and_recompressed_copies(tmp_path):
    for seed in range(8):
        image = make_speckle(seed, (200, 240))
        for name, pixels in (("old", image), ("new", cv2.resize(image, (400, 300))))[seed // 4 :]:
            save_image(tmp_path / name / f"{name}{seed}.jpg", pixels, quality=70)
            save_image(tmp_path / name / f"{name}{seed}_mask.png", make_box_mask(shape=pixels.shape))
    full = build_index(tmp_path / "old")
    compact = reload_index(full.to_compact(), tmp_path)
    assert len(compact.to_bytes()) < len(full.to_bytes()) / 10
    merged = reload_index(TrainingIndex.from_union([compact, build_index(write_pairs(tmp_path / "own"))]), tmp_path)
    for index in (compact, merged):
        assert find_overlap(index, tmp_path / "new") == (["new0", "new1", "new2", "new3"], CHECKED)


def test_a_compact_index_has_no_patient_hash_and_excludes_groups_by_their_images(tmp_path):
    samples = read_samples(load_dataset(write_uclm(tmp_path / "uclm", ["ALWI", "BOBA"])))
    index = TrainingIndex.from_samples(samples[:1]).to_compact()
    assert not index.tokens
    assert find_overlap(index, tmp_path / "uclm") == (["ALWI_000", "ALWI_001", "ALWI_002"], IMAGES_ONLY)
    assert find_overlap(index, write_site(tmp_path / "site", 0, ["ALWI"])) == ([], CHECKED)


def test_held_out_images_are_counted_as_source_and_not_excluded(tmp_path):
    cohort = Cohort.from_datasets([load_dataset(write_pairs(tmp_path / "data", 4))], Split())
    index = reload_index(TrainingIndex.from_union([cohort.build_training_index()]), tmp_path)
    overlap = index.find_overlap(cohort.select("test"), ["test group"], None)
    assert (overlap.groups, overlap.source_count) == (set(), 1)


def test_seeds_share_one_search_of_an_external_set(tmp_path):
    datasets = [load_dataset(write_site(tmp_path / "old", 7100, "abcdef"))]
    external = write_site(tmp_path / "new", 7200, "xy")
    indexes = [Cohort.from_datasets(datasets, Split(), seed).build_training_index() for seed in range(3)]
    find_overlap(TrainingIndex.from_union(indexes[:1]), external)
    with mock.patch("bus_seg.duplicates.sets.find_pairs", wraps=find_pairs) as search:
        assert [find_overlap(TrainingIndex.from_union([index]), external)[0] for index in indexes] == [[]] * 3
    search.assert_not_called()


def test_only_near_duplicates_of_trained_images_are_excluded(tmp_path):
    for seed in range(3):
        for name, size in (("old", (200, 160)), ("new", (300, 240))):
            save_image(tmp_path / f"{name}/scan{seed}.png", cv2.resize(make_speckle(seed, (160, 200)), size))
            save_image(tmp_path / f"{name}/scan{seed}_mask.png", make_box_mask(shape=size[::-1]))
    cohort = Cohort.from_datasets([load_dataset(tmp_path / "old")], Split())
    expected = [sample.case.id for sample in cohort.select("train", "val")]
    assert find_overlap(cohort.build_training_index(), tmp_path / "new")[0] == expected
