"""Collects the identifiers of 2D and 3D cases from tables, DICOM headers and paths.

A false join only unbalances a split, and a missed one leaks, so ambiguous evidence joins.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bus_seg.core.case import Case, Identifier, IdentifierSource
from bus_seg.core.errors import InputError
from bus_seg.datasets import patient_paths as paths
from bus_seg.datasets.group_keys import fold_identifier, normalize_identifier
from bus_seg.datasets.subsets import parse_subset_column, parse_subset_names
from bus_seg.io.files import get_stem, is_dicom
from bus_seg.io.tables import Row
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.names import normalize_name

ID_WORD = r"(?:_?(?:u?id|ids|identifier|no|nr|num|number|code|key|name|hash|index|instance_?uid))"
# The first column that a row fills is its `Case.patient`.
PRIMARY_COLUMNS = tuple(
    re.compile(rf"(?:\w+_|anon\w*)?(?:{pattern})")
    for pattern in (
        rf"(?:patient|pat|pt|subject|subj|participant|person|woman|paciente|patientin){ID_WORD}",
        r"patient|subject|participant|paciente|pid|mrn|medical_record(?:_n\w+)?|id_pa[ct]iente?",
        rf"(?:case|study|exam|accession|visit|lesion|mass){ID_WORD}|case|accession",
    )
)
RECORD_COLUMN = PRIMARY_COLUMNS[-1]
# These only add identifiers, since a change of `Case.patient` changes the fingerprint of a dataset.
SECONDARY_COLUMN = re.compile(
    rf"(?:\w+_)?(?:pseudonym|pseudo_?id|anon_?id|(?:patienten|paziente|individual|nhs|chart){ID_WORD}|paziente"
    rf"|(?:patient|subject|participant|mrn){ID_WORD}?_(?:\d|anon\w*|orig\w*|hashed|pseudo\w*|old|new)|mrn{ID_WORD}"
    r"|(?:id|no|number)_(?:of_)?(?:subject|participant|patient)s?|patients|subjects)"
)
PLACEHOLDER = re.compile(r"anon(ymous|ymi[sz]ed)?(patient|id)?|unknown|none|removed|patient(id)?|id|test|x+|0+|\W*")
DICOM_KEYWORDS = ("PatientID", "PatientName", "AccessionNumber", "StudyInstanceUID")
MAX_PATIENTS_PER_RECORD = 2  # a lesion number that more patients share counts within each patient

Values = Sequence[str | None]  # one for each case


@dataclass(frozen=True)
class _Evidence:
    """The values of one source. With `is_primary`, they may become `Case.patient`."""

    source: IdentifierSource
    values: Values
    is_primary: bool = False
    is_tentative: bool = False


def find_patient_columns(header: Iterable[str]) -> list[str]:
    """Return the normalised column names in `header` that hold identifiers, the most reliable first."""
    header = list(header)
    patterns = (*PRIMARY_COLUMNS, SECONDARY_COLUMN)
    return list(dict.fromkeys(name for pattern in patterns for name in header if pattern.fullmatch(name)))


def read_row_identifiers(row: Row) -> list[Identifier]:
    """Return the identifiers in the cells of `row`, the most reliable first."""
    return [
        Identifier(
            IdentifierSource.RECORD_COLUMN if RECORD_COLUMN.fullmatch(column) else IdentifierSource.PATIENT_COLUMN,
            row[column],
            column,
        )
        for column in find_patient_columns(row.cells)
        if row[column]
    ]


def apply_identity_columns(case: Case, *rows: Row) -> Case:
    """Return `case` with the identifiers and the subset from its table rows.

    Raises:
        InputError: If the case is annotated and all identifier columns of its rows are empty.
    """
    identifiers = list(dict.fromkeys(identifier for row in rows for identifier in read_row_identifiers(row)))
    columns = find_patient_columns(rows[0].cells)
    if columns and not identifiers and case.is_annotated:
        rows[0].get_required(columns[0])
    primary_values = (
        identifier.value
        for pattern in PRIMARY_COLUMNS
        for identifier in identifiers
        if pattern.fullmatch(identifier.column)
    )
    return replace(
        case,
        patient=next(primary_values, case.patient),
        identifiers=(*identifiers, *case.identifiers),
        subset=next(filter(None, map(parse_subset_column, rows)), case.subset),
    )


def identify_cases(cases: Sequence[Case], root: Path) -> list[Case]:
    """Return `cases` with the identifiers and subsets that their headers and their paths below `root` give."""
    chains = [_get_directory_names(case.image, root) for case in cases]
    categories = paths.find_category_names(chains)
    cases = _drop_uninformative_columns(cases)
    evidence = list(_read_dicom_evidence(cases))
    evidence += _read_path_evidence(cases, chains, categories, evidence[0].values, root)
    evidence = [item for item in map(_downgrade_constant, evidence) if any(item.values)]
    identified = []
    for index, (case, chain) in enumerate(zip(cases, chains, strict=True)):
        identifiers, patient = list(case.identifiers), case.patient
        known = {normalize_identifier(identifier.value) for identifier in identifiers}
        for item in evidence:
            if value := item.values[index]:
                patient = patient or (value if item.is_primary else None)
                if item.source is not IdentifierSource.VIEW_NAME or normalize_identifier(value) not in known:
                    identifiers.append(Identifier(item.source, value, is_tentative=item.is_tentative))
                    known.add(normalize_identifier(value))
        subset = case.subset or parse_subset_names(chain)
        case = replace(case, patient=patient, identifiers=tuple(dict.fromkeys(identifiers)), subset=subset)
        identified.append(anonymize_case_id(case, chain, categories))
    # One subset for all cases, as from the name of a wrapping directory, is no split.
    is_split = len({case.subset for case in identified if case.is_annotated}) > 1
    return identified if is_split else [replace(case, subset=None) for case in identified]


def anonymize_case_id(case: Case, chain: Sequence[str], categories: Collection[str]) -> Case:
    """Return `case` with a digest in place of any directory name in its id that may name the patient.

    Args:
        case: Its id has directory names as a prefix if another file has the same stem.
        chain: The names of its directories.
        categories: Directory names that identify no patient.
    """
    stem = get_stem(case.image)
    if all(name in categories for name in chain if f"{name}_" in case.id.removesuffix(stem)):
        return case
    files = sorted(case.image.iterdir()) if case.image.is_dir() else [case.image]
    suffix = compute_digest([case.id, [compute_file_digest(file) for file in files if file.is_file()]])[:8]
    return replace(case, id=f"{stem}_{suffix}", alias=case.id)


def _drop_uninformative_columns(cases: Sequence[Case]) -> list[Case]:
    """Remove secondary columns that are constant, or that count lesions or visits within each patient."""
    values: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(cases))
    for index, case in enumerate(cases):
        for identifier in case.identifiers:
            if identifier.column and identifier.source is not IdentifierSource.PSEUDONYM:
                values[identifier.column][index] = identifier.value
    patients = [case.patient if _has_patient_column(case) else None for case in cases]
    dropped = {
        column
        for column, cells in values.items()
        if _is_constant(cells)
        or (
            RECORD_COLUMN.fullmatch(column)
            and not any(re.search(r"[1-9]\d", cell) for cell in cells if cell)
            and _is_coarser(cells, patients, MAX_PATIENTS_PER_RECORD)
        )
    }
    return [
        replace(
            case,
            identifiers=tuple(
                identifier
                for identifier in case.identifiers
                if identifier.column not in dropped or identifier.value == case.patient
            ),
        )
        for case in cases
    ]


def _read_dicom_evidence(cases: Sequence[Case]) -> Iterator[_Evidence]:
    """Yield the patient id first."""
    headers = [_read_header(case.image) for case in cases]
    has_patient_one = any(header.get("PatientID", "").lstrip("0") == "1" for header in headers)

    def read_values(keyword: str) -> Values:
        texts = [header.get(keyword, "") for header in headers]
        counts_from_zero = keyword == "PatientID" and has_patient_one
        return [
            None if PLACEHOLDER.fullmatch(fold_identifier(text)) and not (counts_from_zero and text.isdigit()) else text
            for text in texts
        ]

    ids, names, accessions, studies = map(read_values, DICOM_KEYWORDS)
    patients = [patient_id or name for patient_id, name in zip(ids, names, strict=True)]
    yield _Evidence(IdentifierSource.DICOM_PATIENT, patients, is_primary=True)
    yield _Evidence(IdentifierSource.DICOM_STUDY, studies)
    for source, values in ((IdentifierSource.DICOM_NAME, names), (IdentifierSource.DICOM_ACCESSION, accessions)):
        if values != patients and not _is_coarser(values, ids, MAX_PATIENTS_PER_RECORD):
            # A lone name or accession number may be the anonymiser's.
            yield _Evidence(source, values, is_tentative=len(set(values) - {None}) < 2)


def _read_header(path: Path) -> dict[str, str]:
    file = next(filter(is_dicom, sorted(path.iterdir()) if path.is_dir() else [path]), None)
    if file:
        from bus_seg.io.dicom import read_identifiers  # pydicom is slow to import

        with suppress(InputError):  # decoding the pixels reports the cause
            return read_identifiers(file)
    return {}


def _read_path_evidence(
    cases: Sequence[Case],
    chains: Sequence[Sequence[str]],
    categories: Collection[str],
    dicom_patients: Values,
    root: Path,
) -> Iterator[_Evidence]:
    stems = [normalize_name(get_stem(case.image)) for case in cases]
    numbers = [paths.parse_patient_number(stem) for stem in stems]
    known = [
        case.patient or dicom or number for case, dicom, number in zip(cases, dicom_patients, numbers, strict=True)
    ]
    directories = [[name for name in chain if name not in categories] for chain in chains]
    levels = paths.find_patient_levels(directories, known)
    leading = [
        number if paths.LEADING_PATIENT.match(stem) else None for stem, number in zip(stems, numbers, strict=True)
    ]
    candidates = [
        *(_Evidence(IdentifierSource.DIRECTORY, level, is_primary=True) for level in levels),
        *_read_directory_variants(directories, levels),
        _Evidence(IdentifierSource.FILE_NAME, leading, is_primary=True),
        _Evidence(IdentifierSource.FILE_NAME, numbers),
        *_read_view_evidence(stems, chains, known, levels),
    ]
    has_patients = all(case.patient for case in cases if case.is_annotated)
    for item in candidates:
        if not (has_patients and _contradicts_table(item.values, cases)):
            yield replace(item, is_primary=item.is_primary and not has_patients)
    yield _Evidence(IdentifierSource.SCAN_NAME, [_match_group(paths.SCAN_NAME, stem) for stem in stems])
    # Too weak to group by, but enough to recognise a patient that other evidence has established.
    bare_numbers = [_match_group(paths.ONLY_PATIENT, stem) for stem in stems]
    yield _Evidence(IdentifierSource.FILE_NAME, bare_numbers, is_tentative=True)
    if not levels and len(cases) <= paths.MAX_IMAGES_PER_PATIENT_DIRECTORY:
        innermost = [(root.name, *names)[-1] for names in directories]
        names = [name if len(normalize_identifier(name)) > 2 else None for name in innermost]
        yield _Evidence(IdentifierSource.DIRECTORY, names, is_tentative=True)


def _read_directory_variants(directories: Sequence[Sequence[str]], levels: Sequence[Values]) -> Iterator[_Evidence]:
    """Yield the ids in names such as `patient12_visit2` and `4471_left`, and in directories at an unusual depth."""
    numbers = [
        next(filter(None, (paths.parse_patient_number(normalize_name(n)) for n in d)), None) for d in directories
    ]
    outer = levels[0] if levels else [None] * len(directories)
    if not _is_coarser(numbers, outer, paths.MAX_STUDIES_PER_PATIENT):
        yield _Evidence(IdentifierSource.DIRECTORY, numbers)
    prefixes = [paths.parse_shared_prefix(normalize_name(name)) if name else None for name in outer]
    if not _is_coarser(prefixes, outer, paths.MAX_STUDIES_PER_PATIENT):
        yield _Evidence(IdentifierSource.DIRECTORY, prefixes)
    ids = {name for name in outer if name and len(normalize_identifier(name)) > 2}
    yield _Evidence(IdentifierSource.DIRECTORY, [next((n for n in reversed(d) if n in ids), None) for d in directories])


def _read_view_evidence(
    stems: Sequence[str], chains: Sequence[Sequence[str]], known: Values, levels: Sequence[Values]
) -> Iterator[_Evidence]:
    """Yield what `4471_1.png` shares with `4471_2.png`, and `left/17.png` with `right/17.png`."""
    prefixes = [paths.parse_shared_prefix(_match_group(paths.SCAN_NAME, stem) or stem) for stem in stems]
    is_view = [any(paths.VIEW_DIRECTORY.fullmatch(normalize_name(name)) for name in chain) for chain in chains]
    view_stems = [stem if is_in_view else None for stem, is_in_view in zip(stems, is_view, strict=True)]
    for values in (prefixes, view_stems):
        counts = Counter(filter(None, values))
        if counts.total() > paths.MAX_IMAGES_PER_PATIENT * len(counts):
            continue
        # Under a patient's directory, such names restart for each patient.
        if not any(_is_coarser(values, patients, 1) for patients in (known, *levels)):
            is_grouping = paths.MIN_PATIENT_DIRECTORIES <= len(counts) < counts.total()
            yield _Evidence(IdentifierSource.VIEW_NAME, values, is_tentative=not is_grouping)


def _contradicts_table(values: Values, cases: Sequence[Case]) -> bool:
    """Return whether `values` merge too many of the table's patients to be patient ids, as site names do."""
    if not any(map(_has_patient_column, cases)):
        limit = paths.MAX_IMAGES_PER_PATIENT
    else:
        limit = paths.MAX_STUDIES_PER_PATIENT if any(re.search(r"\d", value or "") for value in values) else 1
    return _is_coarser(values, [case.patient for case in cases], limit)


def _has_patient_column(case: Case) -> bool:
    sources = (IdentifierSource.PATIENT_COLUMN, IdentifierSource.PSEUDONYM)
    return any(identifier.source in sources for identifier in case.identifiers)


def _downgrade_constant(evidence: _Evidence) -> _Evidence:
    """Make a value that many images share tentative: it is one patient's, or a placeholder."""
    if evidence.source is IdentifierSource.SCAN_NAME or not _is_constant(evidence.values):
        return evidence
    is_plausible = sum(map(bool, evidence.values)) <= paths.MAX_IMAGES_PER_PATIENT_DIRECTORY
    return _Evidence(evidence.source, evidence.values if is_plausible else [], is_tentative=True)


def _is_constant(values: Values) -> bool:
    counts = Counter(filter(None, values))
    return len(counts) == 1 and counts.total() > paths.MAX_IMAGES_PER_PATIENT


def _is_coarser(values: Values, patients: Values, limit: int) -> bool:
    """Return whether a value spans more than `limit` patients on average, or a lone value spans several."""
    pairs = {
        (value, normalize_identifier(patient))
        for value, patient in set(zip(values, patients, strict=True))
        if value and patient
    }
    value_count = len({value for value, _ in pairs})
    return len(pairs) > (limit * value_count if value_count > 1 else 1)


def _match_group(pattern: re.Pattern[str], text: str) -> str | None:
    return match[1] if (match := pattern.fullmatch(text)) else None


def _get_directory_names(path: Path, root: Path) -> tuple[str, ...]:
    return path.parent.relative_to(root).parts if path.is_relative_to(root) else path.parent.parts[-2:]
