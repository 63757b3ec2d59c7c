import numpy as np
import pandas as pd
import pytest

from bus_seg import InputError, load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.samples import compute_fingerprint, read_samples
from bus_seg.datasets.splits import Split
from tests.support import make_box_mask, make_speckle, save_image, write_busi, write_uclm


def load_samples(root, layout=None):
    return {sample.case.id: sample for sample in read_samples(load_dataset(root, layout))}


def test_busi_overlapping_masks_and_small_components(tmp_path):
    root = write_busi(tmp_path / "download (1)/archive/Dataset_BUSI_with_GT")
    save_image(root / "benign/benign (1)_mask_1.png", make_box_mask(40, 20, 60, 40))
    save_image(root / "benign/benign (2)_mask.png", make_box_mask() | make_box_mask(70, 50, 72, 54))
    for system_file in ("benign/._benign (1).png", "benign/Thumbs.db", "../__MACOSX/x/benign/benign (1).png"):
        (root / system_file).parent.mkdir(parents=True, exist_ok=True)
        (root / system_file).write_bytes(b"system_file")
    samples = load_samples(tmp_path, "busi")
    assert [sample.n_lesions for sample in samples.values()] == [2] + [1] * 7 + [0] * 4
    assert np.array_equal(samples["benign (1)"].mask(["lesion"]) * 255, make_box_mask() | make_box_mask(40, 20, 60, 40))
    assert samples["benign (2)"].mask(["lesion"]).sum() == 600 + 8
    assert np.array_equal(samples["malignant (2)"].mask(["benign", "malignant"]), make_box_mask(value=2))
    assert "4 of 437 benign" in load_dataset(root).notes[0]


def test_uclm_colours_patients_copies_and_stretched_masks(tmp_path):
    samples = load_samples(write_uclm(tmp_path))
    labels = {name: sample.mask(["benign", "malignant"]) for name, sample in samples.items()}
    assert np.array_equal(labels["ALWI_000"], make_box_mask(value=1))
    assert np.array_equal(labels["ALWI_001"], make_box_mask(value=2))
    assert np.array_equal(labels["HESN_000"], make_box_mask(10, 5, 25, 15, (30, 40), 1))
    assert [samples[f"ALWI_00{n}"].case.extra["doppler"] for n in range(3)] == ["no", "yes", "yes"]
    groups = dict(zip(samples, find_groups(list(samples.values())).names, strict=True))
    assert len(set(groups.values())) == 5
    assert groups["CHVI_002"] == groups["CHCO_001"]


def test_a_uclm_mask_of_another_shape_is_refused(tmp_path):
    save_image(write_uclm(tmp_path) / "images/ALWI_000.png", make_speckle(0, (40, 40)))
    with pytest.raises(InputError, match=r"ALWI_000\.png: the mask is 80 x 60 but its image is 40 x 40"):
        load_samples(tmp_path)


def test_breast_spacing_and_further_lesions(tmp_path):
    files = {"case001": make_speckle(1), "case002": make_speckle(2), "case001_tumor": make_box_mask()}
    files |= {"case001_other1": make_box_mask(0, 0, 5, 5), "case001_other2": make_box_mask(60, 40, 70, 50)}
    for name, array in files.items():
        save_image(tmp_path / f"BrEaST-Lesions_USG-images_and_masks/{name}.png", array, "RGBA")
    columns = "CaseID Image_filename Mask_tumor_filename Mask_other_filename Pixel_size BIRADS Age Classification"
    rows = [
        (
            1,
            "case001.png",
            "case001_tumor.png",
            "case001_other1.png&case001_other2.png",
            0.0078125,
            "4a",
            57,
            "malignant",
        ),
        (2, "case002.png", None, None, 0.005, 1, "not available", "normal"),
    ]
    pd.DataFrame(rows, columns=columns.split()).to_excel(
        tmp_path / "BrEaST-Lesions-USG-clinical-data.xlsx", index=False
    )
    first, second = load_samples(tmp_path).values()
    assert (first.case.spacing, first.n_lesions) == ((0.078125, 0.078125), 3)
    assert (first.case.extra, second.case.extra) == ({"birads": "4a", "age": "57"}, {"birads": "1"})
    assert set(np.unique(first.mask(["benign", "malignant"]))) == {0, 2, 255}
    assert not second.has_lesion


def test_busbra_views_share_a_group_and_sizes_come_from_files(tmp_path):
    lines = ["ID,Case,Histology,Pathology,BIRADS,Device,Width,Height,Side,BBOX"]
    for n, name in enumerate(["0001-l", "0001-r", "0002-s"]):
        save_image(tmp_path / f"BUSBRA/Images/bus_{name}.png", make_speckle(n))
        save_image(tmp_path / f"BUSBRA/Masks/mask_{name}.png", make_box_mask(), "1")
        lines.append(f'bus_{name},{int(name[:4])},cyst,benign,2,GE,80,999,left,"[20,10,30,20]"')
    (tmp_path / "BUSBRA/bus_data.csv").write_text("\n".join(lines))
    samples = list(load_samples(tmp_path, "busbra").values())
    assert find_groups(samples).names == ["busbra/bus_0001-l", "busbra/bus_0001-l", "busbra/bus_0002-s"]
    assert {(sample.shape, sample.n_lesions) for sample in samples} == {((60, 80), 1)}


def test_missing_and_ambiguous_datasets_are_named(tmp_path):
    write_busi(tmp_path / "one", 1)
    with pytest.raises(InputError, match=r"holds no uclm dataset.*data_dir"):
        load_dataset(tmp_path, "uclm")
    write_busi(tmp_path / "two", 1)
    with pytest.raises(InputError, match="several datasets"):
        load_dataset(tmp_path, "busi")
    (tmp_path / "two/benign/benign (1)_mask.png").unlink()
    assert [case.id for case in load_dataset(tmp_path / "two").unannotated_cases] == ["benign (1)"]


def test_fingerprint_depends_on_content_and_not_on_location(tmp_path):
    one, two = write_busi(tmp_path / "one", 1), write_busi(tmp_path / "two", 1)
    assert compute_fingerprint(read_samples(load_dataset(one))) == compute_fingerprint(read_samples(load_dataset(two)))
    save_image(two / "benign/benign (1)_mask.png", make_box_mask(x1=51))
    assert compute_fingerprint(read_samples(load_dataset(one))) != compute_fingerprint(read_samples(load_dataset(two)))


def test_busbra_official_folds_are_tested_and_their_duplicates_do_not_train(tmp_path):
    cases, folds = ["ID,Case,Pathology"], ["ID,Pathology,kFold,valid_1"]
    for index in range(11):
        save_image(tmp_path / f"Images/bus_{index:04}-s.png", make_speckle(index % 10))  # the last copies the first
        save_image(tmp_path / f"Masks/mask_{index:04}-s.png", make_box_mask())
        cases.append(f"bus_{index:04}-s,{index},benign")
        folds.append(f"bus_{index:04}-s,benign,{min(index // 2 + 1, 5)},1")
    for name, lines in (("bus_data.csv", cases), ("5-fold-cv.csv", folds)):
        (tmp_path / name).write_text("\n".join(lines))
    datasets = [load_dataset(tmp_path)]
    cohorts = [Cohort.from_datasets(datasets, Split(folds=5, official=True), fold=fold) for fold in range(5)]
    assert [cohort.get_indices("test") for cohort in cohorts] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9, 10]]
    assert [cohort.get_indices("unused") for cohort in cohorts] == [[10], [], [], [], [0]]
    with pytest.raises(InputError, match=r"no official fold for 'bus_0000-s' with split\.folds=10"):
        Cohort.from_datasets(datasets, Split(folds=10, official=True))


def test_a_prediction_beside_a_busi_mask_is_not_used(tmp_path):
    save_image(prediction := write_busi(tmp_path, 1) / "benign/benign (1)_pred.png", make_box_mask(0, 0, 15, 15))
    assert list(load_dataset(tmp_path).excluded_files) == [prediction]
    assert np.array_equal(load_samples(tmp_path)["benign (1)"].mask(), make_box_mask(value=1))
