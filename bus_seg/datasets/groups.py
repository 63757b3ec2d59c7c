"""Groups of cases: a patient, joined with every near-duplicate of that patient's images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bus_seg.core.case import Case, IdentifierSource
from bus_seg.datasets.group_keys import link_cases, list_identifiers
from bus_seg.datasets.samples import Sample
from bus_seg.duplicates.search import find_component_roots
from bus_seg.duplicates.sets import Signatures
from bus_seg.utils.progress import warn_once

SOURCE_DESCRIPTIONS = {
    IdentifierSource.LAYOUT: "its patient ids",
    IdentifierSource.PATIENT_COLUMN: "the column `{column}`",
    IdentifierSource.RECORD_COLUMN: "the column `{column}`",
    IdentifierSource.DICOM_PATIENT: "DICOM Patient ID",
    IdentifierSource.DICOM_NAME: "DICOM Patient's Name",
    IdentifierSource.DICOM_ACCESSION: "DICOM Accession Number",
    IdentifierSource.DICOM_STUDY: "DICOM study",
    IdentifierSource.DIRECTORY: "a directory for each patient",
    IdentifierSource.FILE_NAME: "patient numbers in the file names",
    IdentifierSource.VIEW_NAME: "names that differ only by view",
    IdentifierSource.SCAN_NAME: "names that differ only by copy or frame",
    IdentifierSource.PSEUDONYM: "the pseudonymised ids of its source",
}


@dataclass(frozen=True)
class Groups:
    """The result of grouping a list of cases.

    Attributes:
        names: The group of each case. It is the key of the group's first case, so results hold no patient id.
        evidence: For each dataset, descriptions of what its cases were grouped by.
        repeat_counts: For each dataset, the number of cases whose pixels equal those of an earlier one.
    """

    names: list[str]
    evidence: dict[str, list[str]]
    repeat_counts: dict[str, int]

    def summarize_dataset(self, dataset: str) -> dict[str, object]:
        """Return the fields of summary.json that describe the grouping of `dataset`."""
        return {"grouped_by": self.evidence[dataset], "n_repeats": self.repeat_counts[dataset]}


def collect_signatures(samples: Sequence[Sample]) -> Signatures:
    """Return the image signatures of `samples`."""
    return Signatures.from_arrays([sample.pixel_digest for sample in samples], [sample.signature for sample in samples])


def find_groups(samples: Sequence[Sample], same_patients: bool = True) -> Groups:
    """Group 2D samples by their identifiers and near-duplicates. See `join_groups` for `same_patients`."""
    cases, digests = [sample.case for sample in samples], [sample.pixel_digest for sample in samples]
    pairs = collect_signatures(samples).find_duplicates().tolist()
    return join_groups(cases, digests, pairs, "near-duplicates", same_patients)


def join_groups(
    cases: Sequence[Case],
    content_digests: Sequence[str] = (),
    duplicate_pairs: Sequence[Sequence[int]] = (),
    duplicate_description: str = "",
    same_patients: bool = True,
) -> Groups:
    """Group cases that share an identifier or are duplicates, and log one line for each dataset.

    Args:
        cases: Cases of any number of datasets.
        content_digests: A digest of each case's pixels, if they were read.
        duplicate_pairs: Index pairs of duplicate cases.
        duplicate_description: The kind of duplicates that was searched for.
        same_patients: Whether an id that two of the user's datasets share denotes one patient.
    """
    roots = find_component_roots(len(cases), [*duplicate_pairs, *link_cases(cases, same_patients)])
    groups = Groups([cases[root].key for root in roots], {}, {})
    for dataset, case_count in Counter(case.dataset for case in cases).items():
        indices = [index for index, case in enumerate(cases) if case.dataset == dataset]
        sources = _describe_sources(cases[index] for index in indices)
        evidence = groups.evidence[dataset] = [*sources, *filter(None, [duplicate_description])]
        repeat_count = case_count - len({content_digests[index] for index in indices}) if content_digests else 0
        groups.repeat_counts[dataset] = repeat_count
        group_count = len({groups.names[index] for index in indices})
        caveat = " alone, since no patient ids were found" if evidence and not sources else ""
        warn_once(
            f"{dataset or 'Ground truth'}: {case_count} cases in {group_count} groups, "
            f"grouped by {' and '.join(evidence) or 'nothing'}{caveat}."
            + (f" {repeat_count} are exact duplicates." if repeat_count else "")
        )
    return groups


def _describe_sources(cases: Iterable[Case]) -> list[str]:
    descriptions = (
        SOURCE_DESCRIPTIONS[identifier.source].format(column=identifier.column)
        for case in cases
        for identifier in list_identifiers(case)
        if not identifier.is_tentative
    )
    return list(dict.fromkeys(descriptions))
