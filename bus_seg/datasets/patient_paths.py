"""Patient identifiers in directory names and file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from bus_seg.datasets.group_keys import normalize_identifier
from bus_seg.datasets.subsets import parse_subset_names
from bus_seg.io.naming import IMAGE_DIRECTORY, MASK_DIRECTORY
from bus_seg.storage.names import normalize_name

MIN_PATIENT_DIRECTORIES = 3
MAX_IMAGES_PER_PATIENT = 16  # an id that more images share, with no other id beside it, may be a placeholder
MAX_IMAGES_PER_PATIENT_DIRECTORY = 100
MAX_STUDIES_PER_PATIENT = 4
MAX_CATEGORIES = 12  # more directories of one kind enumerate patients

PATIENT_NUMBER = r"(?:patient|pat|pt|subject|subj|sub|case|p)[ _-]?\d+"
LEADING_PATIENT = re.compile(rf"({PATIENT_NUMBER})[ _.(-]")
EMBEDDED_PATIENT = re.compile(r"(?<![a-z])((?:patient|pat|pt|subject|subj|sub)[ _-]?(?:id[ _-]?)?\d+)")
ONLY_PATIENT = re.compile(rf"({PATIENT_NUMBER})[a-z]?")
NUMERIC_ID = re.compile(r"[a-z]{0,4}[ _-]?\d{3,}")
SCAN_NAME = re.compile(r"(.+?)(?:\.rf\.[0-9a-z]+|[ _.-](?:frame|slice)[ _-]?\d+)")  # `.rf.` marks Roboflow's copies

YEAR = r"(?:19|20)\d\d"
DATE = rf"{YEAR}[ _.-]?[01]\d[ _.-]?[0-3]\d"
VIEW_WORD = (
    r"(?:left|right|lt|rt|trans(?:verse)?|long(?:itudinal)?|sag(?:ittal)?|a?rad(?:ial)?|view|visit|time[ _-]?point"
    r"|session|baseline|follow[ _-]?up|pre|post|b[ _-]?mode|doppler|elasto(?:graphy)?)"
)
VIEW_DIRECTORY = re.compile(rf"{VIEW_WORD}[ _-]?\d*")
# Names of what a patient has several of.
STUDY_DIRECTORY = re.compile(rf"(?:{VIEW_WORD}|study|series|exam|scan|day|week|month|year)[ _-]?\d*|{YEAR}|{DATE}")
SHARED_PREFIX = re.compile(rf"(?!\D*{DATE})(\D*\d{{3,}})[ _.(-].*|(.*?\d)[ _.-]?(?:{VIEW_WORD}.*|[a-z])")

PATHOLOGY_WORD = re.compile(r"benign|malign|normal|cyst|adenoma|carcinoma|cancer")
PARTITION = re.compile(
    r".*bi[ _-]?rads.*|(site|hospital|cent(er|re)|clinic|scanner|batch|fold|part|class|data(set)?"
    r"|dicom|png|jpe?g|raw|lesions?|volumes?|left|right)([ _-]\w{0,2}|\w?\d?|\d\w)"
)

Level = list[str | None]  # for each image, a directory name or None


def find_category_names(chains: Sequence[Sequence[str]]) -> set[str]:
    """Return the directory names that sort images by something other than the patient.

    Args:
        chains: For each image, the names of its directories below the dataset root.
    """
    image_counts = Counter(name for chain in chains for name in set(chain))
    names_by_kind = defaultdict(list)
    for name in image_counts:
        if kind := _classify_category(normalize_name(name)):
            names_by_kind[kind].append(name)
    categories = set()
    for kind, names in names_by_kind.items():
        is_ambiguous = kind == "year" or (kind == "numbered" and _is_enumeration(names))
        is_large = sum(image_counts[name] for name in names) > MAX_IMAGES_PER_PATIENT_DIRECTORY * len(names)
        if is_large or not (is_ambiguous or len(names) > MAX_CATEGORIES):
            categories.update(names)
    return categories


def find_patient_levels(chains: Sequence[Sequence[str]], known_patients: Sequence[str | None]) -> list[Level]:
    """Return the directory levels that identify patients: usually one, or two if either may.

    Args:
        chains: For each image, the names of its directories, without the category names.
        known_patients: For each image, a patient id from another source, if there is one.
    """
    levels: list[Level] = [
        [chain[depth] if depth < len(chain) else None for chain in chains]
        for depth in range(max(map(len, chains), default=0))
    ]
    candidates = [
        level
        for level in levels
        if (_count_names(level) >= MIN_PATIENT_DIRECTORIES or _is_explicit(level))
        and not (_matches_all(STUDY_DIRECTORY, level) and _crosses(level, known_patients))
    ]
    if not candidates:
        return [level for level in levels if _is_small_numbered_level(level)][:1]
    selected, *inner_levels = candidates
    for inner in inner_levels:
        outer_count, inner_count = _count_names(selected), _count_names(inner)
        is_year = _matches_all(re.compile(YEAR), selected)
        if _matches_all(STUDY_DIRECTORY, inner) and inner_count <= max(outer_count, MAX_CATEGORIES):
            continue
        if is_year and (_is_explicit(inner) or inner_count >= MAX_STUDIES_PER_PATIENT * outer_count):
            selected = inner
        elif _crosses(selected, inner) and not _is_explicit(selected):
            # An inner name under several outer ones is a patient with several visits, or a view of several patients.
            is_outer_visit = _matches_all(STUDY_DIRECTORY, selected) or _matches_all(re.compile(r"\D+"), selected)
            is_counter = _matches_all(re.compile(r"\D*0*\d"), inner) and not _is_explicit(inner)
            is_id = _is_explicit(inner) or _matches_all(re.compile(r"\D*[1-9]\d{2,}"), inner)
            if is_outer_visit and not is_counter and (inner_count > outer_count or is_id):
                selected = inner
            elif inner_count > outer_count or (inner_count == outer_count and not is_counter):
                return [selected, inner]
    return [selected]


def is_patient_name(name: str) -> bool:
    """Return whether a directory name has the form of a patient id, such as `patient12` or `4471`."""
    return bool(ONLY_PATIENT.fullmatch(normalize_name(name)) or NUMERIC_ID.fullmatch(normalize_name(name)))


def parse_patient_number(name: str) -> str | None:
    """Return the patient number in a name such as `case12_left` or `us_patient12`."""
    match = LEADING_PATIENT.match(name) or EMBEDDED_PATIENT.search(name)
    return match[1] if match else None


def parse_shared_prefix(name: str) -> str | None:
    """Return the part of a name such as `4471_2`, `17_left` or `17b` that other views of the patient would share."""
    match = SHARED_PREFIX.fullmatch(name)
    return (match[1] or match[2]) if match else None


def _classify_category(name: str) -> str | None:
    if re.fullmatch(YEAR, name):
        return "year"
    if re.fullmatch(r"(lesion|volume)[ _-]?\d+", name):
        return "numbered"
    if partition := PARTITION.fullmatch(name):
        return partition[1] or "birads"
    if PATHOLOGY_WORD.search(name):
        return "numbered" if re.search(r"\d", name) else "pathology"
    if parse_subset_names([name]):
        return "subset"
    is_role = IMAGE_DIRECTORY.fullmatch(name) or MASK_DIRECTORY.fullmatch(name)
    return "role" if is_role and not re.search(r"\d", name) else None


def _is_enumeration(names: Collection[str]) -> bool:
    """Return True for `benign_1, benign_2` or `4471_benign`, and False for class names `0_benign, 1_malignant`."""
    templates = {re.sub(r"\d+", "0", name) for name in names}
    return len(templates) < len(names) or any(re.search(r"\d{3}|^p\w*\d", normalize_name(name)) for name in names)


def _is_small_numbered_level(level: Level) -> bool:
    counts = Counter(filter(None, level))
    return all(is_patient_name(name) and count <= MAX_IMAGES_PER_PATIENT for name, count in counts.items())


def _is_explicit(level: Level) -> bool:
    return _matches_all(re.compile(PATIENT_NUMBER), level)


def _matches_all(pattern: re.Pattern[str], level: Level) -> bool:
    return all(pattern.fullmatch(normalize_name(name)) for name in set(level) if name)


def _count_names(level: Level) -> int:
    return len({normalize_identifier(name) for name in set(level) if name})


def _crosses(level: Level, values: Sequence[str | None]) -> bool:
    """Return whether one of `values` occurs under several names of `level`."""
    pairs = {
        (normalize_identifier(name), normalize_identifier(value))
        for name, value in set(zip(level, values, strict=True))
        if name and value
    }
    return len(pairs) > len({value for _, value in pairs})
