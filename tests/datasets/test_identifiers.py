"""The groups that identifiers in paths, headers and tables give."""

import pytest

from bus_seg import InputError, load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.group_keys import normalize_identifier
from bus_seg.datasets.groups import find_groups, join_groups
from bus_seg.datasets.pseudonyms import to_shareable_id
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.splits import Split
from bus_seg.io.tables import write_table
from tests.datasets.layouts import load_groups, partition, write_case, write_site
from tests.support import write_busi, write_pairs

NAMES = ["Abel", "Brandt", "Castro", "Dietz", "Parton", "Rawle"]
THREE_PAIRS = [["scan0", "scan1"], ["scan2", "scan3"], ["scan4", "scan5"]]


def group_by_paths(root, stems):
    """Return the groups of one image at each of `stems`, as lists of indices. Pixels are not compared."""
    for stem in stems:
        write_case(root / stem, 0)
    cases = load_dataset(root).cases
    indices = [stems.index(case.image.relative_to(root).as_posix().removesuffix(".png")) for case in cases]
    return partition(indices, join_groups(cases).names)


@pytest.mark.parametrize(
    "template",
    [
        "{year}/view{index}",
        "{year}/scan{view}",
        "{year}/{view}/scan",
        "{year}/study{view}/scan",
        "{year}/{year}010{view}/scan",
        "202{view}/{number}/scan",
        "visit{visit}/{number}/scan",
        "visit{visit}/patient{patient}_a",
        "{side}/{number}/scan",
        "{town}/{number}/scan",
        "{pathology}/{name}/scan{view}",
        "{number}_{pathology}/scan{view}",
        "patient{patient}_{pathology}/scan{view}",
        "benign_{patient}/scan{view}",
        "lesion{patient}/scan{view}",
        "patient{patient}_visit{view}/scan",
        "{number}_{side}/scan",
        "{name}/{view}/scan",
        "{wrapper}{number}/scan{view}",
        "{padded}/scan{view}",
        "patient{padded}_{side}",
        "patient{patient}{suffix}",
        "case{patient}{suffix}",
        "us_patient{patient}_{view}",
        "{number}_{view}",
        "{patient}_{side}",
        "img{patient}{letter}",
        "{side}/{patient}",
        "clip{patient}_frame{view}",
    ],
)
def test_paths_group_the_two_views_of_each_patient(tmp_path, template):
    stems = [
        template.format(
            index=2 * patient + view,
            patient=patient + 1,
            view=view,
            year=2001 + patient,
            number=4471 + patient,
            padded=str(patient + 1).zfill(1 + 3 * view),
            name=NAMES[patient],
            visit=(patient + view) % 3,
            town=("north", "south", "west")[(patient + view) % 3],
            side=("left", "right")[view],
            pathology=("benign", "malignant")[view],
            suffix=("", "_b")[view],
            letter="ab"[view],
            wrapper="late/" if patient == view == 1 else "",
        )
        for patient in range(6)
        for view in range(2)
    ]
    assert group_by_paths(tmp_path, stems) == [[2 * patient, 2 * patient + 1] for patient in range(6)]


@pytest.mark.parametrize(
    "directories",
    [
        ["site1", "site2", "siteC"],
        ["0_normal", "1_benign", "2_malignant"],
        ["birads_3", "birads_4a", "BI-RADS 5"],
        ["fold0", "fold1", "fold2"],
        ["benign", "malignant", "cysts"],
    ],
)
def test_category_directories_join_nothing(tmp_path, directories):
    stems = [f"{directory}/case{index:03}" for directory in directories for index in range(2)]
    assert len(group_by_paths(tmp_path, stems)) == 6


def test_many_numbered_directories_are_patients_whatever_their_prefix(tmp_path):
    assert len(group_by_paths(tmp_path, [f"data{index // 2}/scan{index}" for index in range(26)])) == 13


def test_years_above_many_patient_directories_are_not_patients(tmp_path):
    stems = [f"{2019 + index // 8}/A{index // 2}/scan{index}" for index in range(24)]
    assert len(group_by_paths(tmp_path, stems)) == 12


def test_two_numbered_directories_are_patients(tmp_path):
    assert group_by_paths(tmp_path, ["1950/a", "1950/b", "4471/c", "4471/d"]) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("spelling", ["0017", "17.0", "P-017", "patient 17", "sub-17", "ID17", "\uff11\uff17"])
def test_spellings_of_one_id_are_equal(spelling):
    assert normalize_identifier(spelling) == "17"


def test_different_ids_stay_different():
    ids = ["1-23", "12-3", "123", "1230", "A123", "B123", "0", "10", "1.5", "p", "-"]
    assert len(set(map(normalize_identifier, ids))) == len(ids)


@pytest.mark.parametrize("column", ["PatientUID", "anon_patient_id", "Study ID", "MRN", "Pseudonym", "patient_id_orig"])
def test_identifier_columns_ignore_spaces_and_unicode_form(tmp_path, column):
    ids = ["AB 12", "ab-012", "M\u00fcller", "Mu\u0308ller", "\uff17", "007"]
    rows = [{"file": f"scan{index}.png", column: patient} for index, patient in enumerate(ids)]
    write_table(write_pairs(tmp_path, 6) / "list.csv", rows)
    assert load_groups(tmp_path) == THREE_PAIRS


@pytest.mark.parametrize("keyword", ["PatientID", "PatientName", "AccessionNumber"])
def test_dicom_tags_group_beside_unique_pseudonyms(tmp_path, keyword):
    for index in range(6):
        write_case(tmp_path / f"scan{index}", index, **{"PatientID": f"X{index}", keyword: str(index // 2 + 7)})
    write_table(tmp_path / "manifest.csv", [{"image": f"scan{index}", "patient": f"S{index}"} for index in range(6)])
    assert load_groups(tmp_path) == THREE_PAIRS


def test_dicom_patient_zero_is_a_patient_among_counted_ones(tmp_path):
    for index in range(6):
        write_case(tmp_path / f"scan{index}", index, PatientID=str(index // 2), PatientName="Same^Name")
    assert load_groups(tmp_path) == THREE_PAIRS


@pytest.mark.parametrize("column", ["case_id", "patient"])
def test_directories_group_beside_an_id_for_each_image(tmp_path, column):
    for index in range(6):
        write_case(tmp_path / f"{4471 + index // 2}/scan{index}", index)
    write_table(tmp_path / "manifest.csv", [{"image": f"scan{index}", column: index} for index in range(6)])
    assert load_groups(tmp_path) == THREE_PAIRS


def test_a_patient_column_overrides_site_directories(tmp_path):
    for index in range(6):
        write_case(tmp_path / ("north", "south", "west")[index % 3] / f"scan{index}", index)
    write_table(tmp_path / "manifest.csv", [{"image": f"scan{index}", "patient": index // 2} for index in range(6)])
    assert load_groups(tmp_path) == THREE_PAIRS


@pytest.mark.parametrize("columns", [{"lesion_id": "121212121212"}, {"mrn": "223344556611"}])
def test_counters_and_a_second_numbering_join_no_patients(tmp_path, columns):
    write_site(tmp_path, 0, "112233445566", **{name: list(cells) for name, cells in columns.items()})
    assert [len(group) for group in load_groups(tmp_path)] == [2] * 6


def test_a_table_beside_the_manifest_adds_its_patients(tmp_path):
    write_pairs(tmp_path, 6)
    write_table(tmp_path / "manifest.csv", [{"image": f"scan{index}", "label": "benign"} for index in range(6)])
    write_table(tmp_path / "clinical.csv", [{"file": f"scan{index}", "mrn": index // 2} for index in range(6)])
    assert load_groups(tmp_path) == THREE_PAIRS


def test_a_table_of_patients_applies_to_files_named_like_busi(tmp_path):
    images = sorted(path.name for path in write_busi(tmp_path, 2).rglob("*).png"))
    write_table(tmp_path / "list.csv", [{"image": name, "patient": name[:3]} for name in images])
    assert [len(group) for group in load_groups(tmp_path)] == [2, 2, 2]


@pytest.mark.parametrize("name", ["labels.csv", "manifest.csv", "labels.txt"])
def test_a_table_without_a_header_asks_for_one(tmp_path, name):
    (write_pairs(tmp_path, 2) / name).write_text("scan0.png,benign\nscan1.png,malignant")
    with pytest.raises(InputError, match=f"{name}: lists images from row 1, but has no header row"):
        load_dataset(tmp_path)


def test_a_subset_list_needs_no_header(tmp_path):
    (write_pairs(tmp_path) / "test.csv").write_text("scan0.png\nscan2.png")
    assert [case.subset for case in load_dataset(tmp_path).cases] == ["test", None, "test"]


def test_combined_datasets_join_by_an_identifier_that_is_not_the_primary_one(tmp_path):
    for index in range(8):
        write_case(tmp_path / f"visit{index % 2}/IM{index}", index, PatientID=str(4471000 + index // 2))
    write_table(tmp_path / "visit0/manifest.csv", [{"image": f"IM{i}", "patient": f"S{i}"} for i in range(0, 8, 2)])
    datasets = [load_dataset(tmp_path / name) for name in ("visit0", "visit1")]
    cohort = Cohort.from_datasets(datasets, Split())
    assert cohort.groups.names[:4] == cohort.groups.names[4:] == [f"visit0/IM{index}" for index in range(0, 8, 2)]
    assert len(set(Cohort.from_datasets(datasets, Split(), same_patients=False).groups.names)) == 8


def test_a_study_uid_joins_datasets_even_of_different_patients(tmp_path):
    for index, name in enumerate("ab"):
        write_case(tmp_path / name / "scan", index, PatientID=name, StudyInstanceUID="1.2.3.4")
    samples = [sample for name in "ab" for sample in read_samples(load_dataset(tmp_path / name))]
    assert find_groups(samples, same_patients=False).names == ["a/scan", "a/scan"]


def test_only_ids_that_contain_an_identifier_are_replaced_for_sharing(tmp_path):
    for index, stem in enumerate(["patient12_left", "scan", "x4471"]):
        write_case(tmp_path / stem, index, PatientID=("77", "78", "004471")[index])
    ids = [to_shareable_id(case.id, case) for case in load_dataset(tmp_path).cases]
    assert [len(name) for name in ids] == [29, 4, 29]
    assert ids[0] == to_shareable_id("patient12_left", None) != ids[2]
