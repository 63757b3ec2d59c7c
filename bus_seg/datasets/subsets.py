"""The subsets of a split, and their spellings in tables and paths."""

import re
from collections.abc import Iterable

from bus_seg.core.errors import InputError
from bus_seg.io.tables import Row
from bus_seg.storage.names import normalize_name

SUBSETS = TRAIN, VAL, TEST = "train", "val", "test"
EXTERNAL, UNUSED = "external", "unused"
SUBSET_SYNONYMS = {"training": TRAIN, "valid": VAL, "validation": VAL, "dev": VAL, "testing": TEST, "holdout": TEST}
SPLIT_COLUMNS = ("set", "subset", "partition", "data_split", "dataset_split", "train_test", "phase")
SUBSET_IN_NAME = re.compile(
    r"(?:.*[ _.-])?(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:\d{4}|[ _-]?(?:set|data(?:set)?|images?|imgs?))?"
)
NNUNET_SUBSETS = {"imagestr": TRAIN, "imagests": TEST}


def parse_subset_column(row: Row) -> str | None:
    """Return the subset that `row` gives in the column `split` or one of its synonyms."""
    for column in ("split", *SPLIT_COLUMNS):
        subset = SUBSET_SYNONYMS.get(row.get_keyword(column), row.get_keyword(column))
        if subset in (*SUBSETS, EXTERNAL, UNUSED):
            return subset
    if row["split"]:
        raise InputError(
            f"{row.location}: `split` must be train, val, test, {EXTERNAL} or {UNUSED}, got {row['split']!r}."
        )
    return None


def parse_subset_names(names: Iterable[str]) -> str | None:
    """Return the subset that the last matching directory or file name in `names` denotes."""
    for name in map(normalize_name, reversed(list(names))):
        if match := SUBSET_IN_NAME.fullmatch(name):
            return SUBSET_SYNONYMS.get(match[1], match[1])
        if name in NNUNET_SUBSETS:
            return NNUNET_SUBSETS[name]
    return None
