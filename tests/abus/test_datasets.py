import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bus_seg import InputError
from bus_seg.abus import load_volumes
from bus_seg.abus.cache import cache_volumes
from bus_seg.abus.cohort import split_volumes
from bus_seg.datasets.splits import Split
from bus_seg.io.volumes import write_volume

SHAPE, SPACING, GRID = (20, 30, 40), (0.5, 0.2, 0.3), (1, 0.4, 0.4)
BOX = "i0,j0,k0,i1,j1,k1"


def write_dataset(root, manifest):
    mask = np.zeros(SHAPE, np.uint8)
    mask[2:6, 10:16, 25:35] = mask[12:18, 3:8, 4:9] = mask[19, 29, 39] = 255
    for seed, name in enumerate("abcdefgh"):
        write_volume(
            root / f"{name}.nrrd", np.random.default_rng(seed % 7).integers(256, size=SHAPE, dtype="u1"), SPACING
        )
    write_volume(root / "mask.nii.gz", mask, SPACING)
    write_volume(root / "transposed.nrrd", mask.T, SPACING)
    write_volume(root / "bare.nrrd", mask, (1, 1, 1))
    (root / "manifest.csv").write_text(manifest)
    return root


def test_masks_boxes_and_lesion_free_volumes(tmp_path):
    rows = [f"volume,mask,{BOX}", "a.nrrd,mask.nii.gz,,,,,,", "b.nrrd,,25,10,2,35,16,6", "c.nrrd,,,,,,,"]
    a, b, c = cache_volumes(load_volumes(write_dataset(tmp_path, "\n".join(rows))), GRID)
    assert [lesion.box.edges.tolist() for lesion in a.lesions] == [[2, 10, 25, 6, 16, 35], [12, 3, 4, 18, 8, 9]]
    assert b.lesions[0].box.edges.tolist() == [2, 10, 25, 6, 16, 35]
    assert (a.voxels.shape, a.instance_ids.max(), b.instance_ids.max(), c.instance_ids.max()) == ((10, 15, 30), 2, 1, 0)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("volume,mask\na.nrrd,transposed.nrrd", "is 20 x 30 x 40, and its volume 40 x 30 x 20"),
        ("volume,mask\nbare.nrrd,mask.nii.gz", "no voxel spacing"),
        ("volume,mask\nmissing.nrrd,", "does not exist"),
        (f"volume,{BOX}\na.nrrd,2,10,25,6,16,35", "lies outside"),
        (f"volume,mask,{BOX}\na.nrrd,mask.nii.gz,20,20,8,30,28,11", "does not fit"),
        ("volume,pathology\na.nrrd,M", "no mask and no box"),
        ("volume,pathology\na.nrrd,fibroadenoma", "lesion-free or unannotated"),
        ("volume,BI-RADS\na.nrrd,4a", "lesion-free or unannotated"),
        ("image,label\na.nrrd,mask.nii.gz", "give it a `mask`"),
        ("volume,pathology\na.nrrd,normal\nb.nrrd,", "row 3: .* lesion-free or unannotated"),
        ("volume,mask,patient\na.nrrd,mask.nii.gz,1\na.nrrd,,2", "`patient` must be equal"),
    ],
)
def test_invalid_manifest_is_described(tmp_path, manifest, message):
    with pytest.raises(InputError, match=message):
        cache_volumes(load_volumes(write_dataset(tmp_path, manifest)), GRID)


def test_patients_and_copies_stay_in_one_subset(tmp_path):
    rows = [f"{name}.nrrd,mask.nii.gz,{patient}" for name, patient in zip("abcdefgh", "12234567", strict=True)]
    volumes = load_volumes(write_dataset(tmp_path, "\n".join(["volume,mask,patient", *rows])))
    for seed in range(10):
        subsets = split_volumes(volumes, GRID, Split(), seed).subsets
        assert (subsets[1], subsets[0], len(set(subsets))) == (subsets[2], subsets[7], 3)  # h is a copy of a


def test_predefined_test_subset_is_kept_and_validation_is_drawn_by_patient(tmp_path):
    subsets = ["train", "train", "train", "train", "train", "test", "test"]
    rows = [
        f"{name}.nrrd,mask.nii.gz,{patient},{subset}"
        for name, patient, subset in zip("abcdefg", "1123456", subsets, strict=True)
    ]
    volumes = load_volumes(write_dataset(tmp_path, "\n".join(["volume,mask,anon_patient_id,split", *rows])))
    for seed in range(5):
        drawn = split_volumes(volumes, GRID, Split(), seed).subsets
        assert [subset.replace("val", "train") for subset in drawn] == subsets
        assert "val" in drawn
        assert drawn[0] == drawn[1]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="It counts open files as Linux lists them.")
def test_many_volumes_keep_fewer_files_open_than_macos_allows(tmp_path):
    (volume,) = cache_volumes(load_volumes(write_dataset(tmp_path, "volume\na.nrrd")), GRID)
    before = len(list(Path("/proc/self/fd").iterdir()))
    for n in range(300):
        assert replace(volume, path=shutil.copy(volume.path, tmp_path / f"{n}.npy")).voxels.any()
    assert len(list(Path("/proc/self/fd").iterdir())) - before < 128


def test_blank_row_with_unlisted_mask_is_ambiguous(tmp_path):
    write_dataset(tmp_path, "volume,mask\na.nrrd,\nb.nrrd,mask.nii.gz")
    shutil.copy(tmp_path / "mask.nii.gz", tmp_path / "a_seg.nii.gz")
    with pytest.raises(InputError, match=r"a_seg\.nii\.gz exists"):
        load_volumes(tmp_path)
    (tmp_path / "manifest.csv").write_text("volume,pathology,birads\na.nrrd,Normal,4")
    assert load_volumes(tmp_path)[0].annotations == ()


def test_identifier_in_any_row_of_a_volume_joins_groups(tmp_path):
    rows = [f"{name}.nrrd,mask.nii.gz,,,,,,,P{name},L{name}" for name in "abcdef"]
    rows += ["a.nrrd,,25,10,2,35,16,6,Pa,Lb", "g.nrrd,mask.nii.gz,,,,,,,0017,Lg"]
    rows[2] = rows[2].replace("Pc", "17")
    volumes = load_volumes(write_dataset(tmp_path, "\n".join([f"volume,mask,{BOX},patient,lesion_id", *rows])))
    a, b, c, d, _, _, g = split_volumes(volumes, GRID, Split()).groups.names
    assert a == b != c == g != d
