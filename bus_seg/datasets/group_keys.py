"""Compares the identifiers of cases, within one dataset and across several."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from bus_seg.core.case import Case, Identifier, IdentifierSource
from bus_seg.core.errors import InputError
from bus_seg.datasets.pseudonyms import compute_pseudonym
from bus_seg.io.tables import Row

PATIENT_PREFIX = re.compile(r"^(?:patient|pat|pt|subject|subj|sub|case|p)?(?:id)?(?=\d)")
RECORD_WORD = re.compile(r"study|exam|accession|visit|lesion|mass|case")
MIN_DISTINCTIVE_LENGTH = 5  # a shorter study number equals some patient number by chance
PUBLIC_FIELD = "public."  # followed by the registry
ENCODED_KEY = re.compile(r"([\w.]+):([0-9a-f]{8}-[0-9a-f]{20})(\??)")  # a question mark means tentative


class GroupKey(NamedTuple):
    """An identifier in the form in which it is compared and stored.

    Attributes:
        field: The source or column that it was read from.
        token: Pseudonym of its normalised value.
        is_tentative: See `Identifier`.
    """

    field: str
    token: str
    is_tentative: bool = False

    @property
    def is_unique(self) -> bool:
        """Whether two hospitals cannot have assigned the value independently."""
        return self.field == IdentifierSource.DICOM_STUDY or self.field.startswith(PUBLIC_FIELD)


class _Holder(NamedTuple):
    """Cases that hold one token in the same way."""

    dataset: str
    key: GroupKey
    fields: frozenset[str]  # of all keys of the case


def fold_identifier(text: str) -> str:
    """Return `text` without differences of letter case, whitespace and Unicode form."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_identifier(text: str) -> str:
    """Return one spelling for ids such as `0017`, `17`, `17.0`, `P-017` and `patient 17`."""
    folded = re.sub(r"^(\d+)[.,]0$", r"\1", fold_identifier(text))
    unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", folded)
    # A separator between two numbers stays, since 1-23 and 12-3 differ.
    joined = re.sub(r"(?<!\d)-|-(?!\d)", "", re.sub(r"[\W_]+", "-", unpadded))
    return PATIENT_PREFIX.sub("", joined) or folded


def list_identifiers(case: Case) -> list[Identifier]:
    """Return all identifiers of `case`, with the one that holds `case.patient` first."""
    if case.patient and all(identifier.value != case.patient for identifier in case.identifiers):
        return [Identifier(IdentifierSource.LAYOUT, case.patient), *case.identifiers]
    return sorted(case.identifiers, key=lambda identifier: identifier.value != case.patient)


def compute_group_keys(case: Case) -> list[GroupKey]:
    """Return the keys of all identifiers of `case`, with that of `case.patient` first."""
    keys = []
    for identifier in list_identifiers(case):
        source, value, column, is_tentative = identifier
        if source is IdentifierSource.PSEUDONYM:
            keys.append(GroupKey(column, value, is_tentative))
            continue
        field = f"{PUBLIC_FIELD}{case.registry}" if case.registry else f"column.{column}" if column else str(source)
        for namespace in _list_namespaces(identifier, value == case.patient):
            token = compute_pseudonym(f"{case.registry}/{namespace}/{normalize_identifier(value)}")
            keys.append(GroupKey(field, token, is_tentative))
    return list(dict.fromkeys(keys))


def format_group_keys(case: Case) -> str:
    """Return the keys of `case` as one table cell, which reveals no identifier."""
    return " ".join(f"{key.field}:{key.token}{'?' * key.is_tentative}" for key in compute_group_keys(case))


def parse_group_keys(row: Row) -> tuple[Identifier, ...]:
    """Return the identifiers in the `group_keys` cell of `row`, as `format_group_keys` wrote them."""
    identifiers = []
    for text in row["group_keys"].split():
        if not (match := ENCODED_KEY.fullmatch(text)):
            raise InputError(f"{row.location}: `group_keys` must stay as bus_seg wrote it, got {text!r}. Restore it.")
        identifiers.append(Identifier(IdentifierSource.PSEUDONYM, match[2], match[1], bool(match[3])))
    return tuple(identifiers)


def link_cases(cases: Sequence[Case], same_patients: bool = True) -> Iterator[tuple[int, int]]:
    """Yield enough index pairs to connect all cases that share an identifier.

    Args:
        cases: Cases of any number of datasets.
        same_patients: Whether an id that two datasets share denotes one patient.
    """
    holders: dict[str, dict[_Holder, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, case in enumerate(cases):
        keys = compute_group_keys(case)
        fields = frozenset(key.field for key in keys)
        for key in keys:
            holders[key.token][_Holder(case.dataset, key, fields)].append(index)
    for indices in holders.values():
        for first, second in combinations_with_replacement(indices, 2):
            if _is_same_patient(first, second, same_patients):
                yield from ((indices[first][0], index) for index in (*indices[first], *indices[second]))


def _is_same_patient(first: _Holder, second: _Holder, same_patients: bool) -> bool:
    if first.key.is_tentative and second.key.is_tentative:
        return False
    if first.dataset != second.dataset:
        return same_patients or first.key.is_unique
    # Two fields that both cases have are separate numberings, which would otherwise chain all patients together.
    fields = {first.key.field, second.key.field}
    return len(fields) == 1 or not fields <= first.fields & second.fields


def _list_namespaces(identifier: Identifier, is_primary: bool) -> list[str]:
    """Return the numberings that the value may belong to. Only values of one numbering are compared."""
    if identifier.source in (IdentifierSource.DICOM_STUDY, IdentifierSource.SCAN_NAME):
        return [identifier.source]
    if identifier.source not in (IdentifierSource.RECORD_COLUMN, IdentifierSource.DICOM_ACCESSION):
        return ["patient"]
    record = RECORD_WORD.findall(identifier.column or identifier.source)[-1]
    is_distinctive = len(normalize_identifier(identifier.value)) >= MIN_DISTINCTIVE_LENGTH
    return ["patient", record] if is_primary or is_distinctive else [record]
