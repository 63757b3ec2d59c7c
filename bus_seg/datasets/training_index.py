"""Index of a model's training and validation data, used to exclude overlapping cases from evaluation."""

import hashlib
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from bus_seg.core.case import Case
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.datasets.group_keys import PUBLIC_FIELD, GroupKey, compute_group_keys, fold_identifier, list_identifiers
from bus_seg.datasets.groups import collect_signatures
from bus_seg.datasets.pseudonyms import KEY_VARIABLE, compute_pseudonym, get_key_id, parse_key_id
from bus_seg.datasets.samples import Sample
from bus_seg.duplicates.sets import Signatures
from bus_seg.duplicates.signatures import SIGNATURE_VERSION, compact_signature
from bus_seg.utils.progress import warn_once

NO_KEY = "none"  # the key id of an image whose identifiers were not stored
PRIVATE_SCOPE, ANY_SCOPE = "private", "any"
FORMAT_2_ROUNDS = 2000
MAX_PADDED_WIDTH = 10  # of a zero-padded id in format 2


class Overlap(NamedTuple):
    """The result of checking a dataset against a `TrainingIndex`.

    Attributes:
        groups: Names of the groups that contain an image or a patient of the index.
        checked: Whether the check was complete, under the keys `images` and `patients`.
        source_count: Number of samples that are copies of an image of the training datasets, held-out ones included.
    """

    groups: set[str]
    checked: dict[str, bool]
    source_count: int


@dataclass(frozen=True)
class TrainingIndex:
    """Image signatures and keyed hashes of patient identifiers. Neither pixels nor ids can be recovered from it.

    Attributes:
        signatures: Signatures of the images.
        key_scopes: For each image, `KEY_ID:SCOPE` entries separated by spaces. They name the key that hashed its
            identifiers, and the numbering that those belong to: a public dataset's, or the user's.
        tokens: The hashes; see `GroupKey`.
        salts: Salts of format 2 indexes, whose digests are among `tokens` after a second, keyed hash.
        is_complete: False if the model also learned from unknown data.
        held_out_digests: Pixel digests of the other images of the training datasets. They exclude nothing.
        superset: Signatures of the whole training datasets, in memory only. They are searched first, since that search
            is the same for every seed and fold, and so is cached.
    """

    signatures: Signatures
    key_scopes: tuple[str, ...]
    tokens: frozenset[str] = frozenset()
    salts: frozenset[str] = frozenset()
    is_complete: bool = True
    held_out_digests: frozenset[str] = frozenset()
    superset: Signatures | None = None

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> TrainingIndex:
        """Return the index of `samples`."""
        keys = [_compute_certain_keys(sample.case) for sample in samples]
        key_scopes = tuple(" ".join(sorted(set(map(_format_key_scope, case_keys)))) for case_keys in keys)
        tokens = frozenset(key.token for case_keys in keys for key in case_keys)
        return cls(collect_signatures(samples), key_scopes, tokens)

    @classmethod
    def from_union(cls, indexes: Sequence[TrainingIndex]) -> TrainingIndex:
        """Return the index of all data in `indexes`. An image in several of them keeps its last `key_scopes` entry."""
        key_scopes = {
            digest: key_scope
            for index in indexes
            for digest, key_scope in zip(index.signatures.pixel_digests.tolist(), index.key_scopes, strict=True)
        }
        supersets = [index.superset for index in indexes if index.superset]
        others = [index.signatures for index in indexes if not index.superset]
        return cls(
            Signatures.from_union([index.signatures for index in indexes]),
            tuple(key_scopes.values()),
            frozenset().union(*(index.tokens for index in indexes)),
            frozenset().union(*(index.salts for index in indexes)),
            all(index.is_complete for index in indexes),
            frozenset().union(*(index.held_out_digests for index in indexes)),
            Signatures.from_union([*supersets, *others]) if supersets else None,
        )

    @classmethod
    def load(cls, path: Path) -> TrainingIndex:
        """Read a seen.npz of any released format. A missing or empty index means that the data is unknown."""
        if not path.exists():
            return cls(collect_signatures([]), (), is_complete=False)
        try:
            with np.load(path) as saved:
                arrays = dict(saved)
            signatures = Signatures(arrays["pixels"], arrays["features"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise InputError(f"{path}: is damaged ({get_first_line(error)}). Copy the directory again.") from error
        image_count = len(signatures.pixel_digests)
        if "tokens" in arrays:
            tokens, salts, held_out = (
                frozenset(arrays.get(name, np.zeros(0)).tolist()) for name in ("tokens", "salts", "held_out")
            )
            is_complete = bool(arrays["is_complete"]) and image_count > 0
            return cls(signatures, tuple(arrays["key_scopes"].tolist()), tokens, salts, is_complete, held_out)
        # Format 1 has no patients. Format 2 has `SALT:DIGEST`, which can be enumerated until it is hashed with the key.
        entries = arrays["patients"].tolist() if "patients" in arrays else None
        key_scope = f"{NO_KEY if entries is None else get_key_id()}:{ANY_SCOPE}"
        salts = frozenset(entry.partition(":")[0] for entry in entries or ())
        tokens = frozenset(map(compute_pseudonym, entries or ()))
        return cls(signatures, (key_scope,) * image_count, tokens, salts, image_count > 0)

    def to_compact(self) -> TrainingIndex:
        """Return an index of about 0.6 kB per image, without patient hashes, for a model that is distributed."""
        features = [compact_signature(signature) for signature in self.signatures.features]
        key_scopes = tuple(re.sub(r"\w+:", f"{NO_KEY}:", entries) for entries in self.key_scopes)
        signatures = Signatures.from_arrays(self.signatures.pixel_digests.tolist(), features)
        return TrainingIndex(signatures, key_scopes, is_complete=self.is_complete)

    def to_bytes(self) -> bytes:
        """Return the content of a seen.npz."""
        arrays: dict[str, Any] = {
            "pixels": self.signatures.pixel_digests,
            "features": self.signatures.features,
            "key_scopes": np.array(self.key_scopes, str),
            "tokens": np.array(sorted(self.tokens), str),
            "salts": np.array(sorted(self.salts), str),
            "held_out": np.array(sorted(self.held_out_digests), str),
        }
        # Only the zeros of compact signatures compress, and compressing the rest is slow.
        is_sparse = 2 * np.count_nonzero(arrays["features"]) < arrays["features"].size
        save = np.savez_compressed if is_sparse else np.savez
        save(file := io.BytesIO(), **arrays, is_complete=self.is_complete, version=SIGNATURE_VERSION)
        return file.getvalue()

    def find_overlap(self, samples: Sequence[Sample], groups: Sequence[str], same_patients: bool | None) -> Overlap:
        """Find the groups that contain a copy of an indexed image, or an indexed patient.

        Args:
            samples: The samples to check.
            groups: The group name of each sample.
            same_patients: Whether an id that matches denotes the same person. Two hospitals may both count from 1.

        Raises:
            InputError: If `same_patients` is None and the result depends on it.
        """
        signatures, names = collect_signatures(samples), np.array(groups)
        is_identical = np.isin(signatures.pixel_digests, self.signatures.pixel_digests)
        overlapping = set(names[is_identical].tolist())
        is_copy = self._find_copies(signatures, ~np.isin(names, list(overlapping)))
        overlapping |= set(names[is_copy].tolist())
        cases = [sample.case for sample in samples]
        matches = [
            (case, group, is_unique)
            for case, group in zip(cases, groups, strict=True)
            if group not in overlapping
            for is_unique in self._match_identifiers(case)
        ]
        overlapping |= {group for _, group, is_unique in matches if is_unique or same_patients}
        ambiguous = list({case.key: case for case, group, _ in matches if group not in overlapping}.values())
        if ambiguous and same_patients is None:
            raise InputError(
                f"{ambiguous[0].dataset}: {len(ambiguous)} images, such as {ambiguous[0].id!r}, have patient ids that "
                "also occur in the model's training data. Are these the same people?\n"
                "Set same_patients=true or same_patients=false; to evaluate, --same-patients or --different-patients."
            )
        checked = {"images": self.is_complete, "patients": self.is_complete and self._can_match_patients(cases)}
        is_source = is_copy | np.isin(signatures.pixel_digests, list(self.held_out_digests))
        _warn_if_unchecked(checked, {case.dataset for case in cases})
        return Overlap(overlapping, checked, int(is_source.sum()))

    def _find_copies(self, signatures: Signatures, is_searched: np.ndarray) -> np.ndarray:
        if self.superset is not None:
            is_searched = is_searched & self.superset.find_copies_in(signatures, np.ones_like(is_searched))
        return self.signatures.find_copies_in(signatures, is_searched)

    def _match_identifiers(self, case: Case) -> Iterator[bool]:
        """Yield, for each identifier of `case` that is in the index, whether it is unique across hospitals."""
        yield from (key.is_unique for key in compute_group_keys(case) if key.token in self.tokens)
        for salt in self.salts:
            for value in _list_format_2_spellings(case):
                if compute_pseudonym(_compute_format_2_entry(f"{case.registry}/{value}", salt)) in self.tokens:
                    yield bool(case.registry)

    def _can_match_patients(self, cases: Sequence[Case]) -> bool:
        """Return whether each numbering that the index shares with `cases` was hashed with the same key."""
        available = {_format_key_scope(key) for case in cases for key in _compute_certain_keys(case)}
        stored = {entry for entries in set(self.key_scopes) for entry in entries.split()}
        return all(
            stored_key == case_key or stored_scope not in (ANY_SCOPE, case_scope)
            for stored_key, stored_scope in (entry.split(":") for entry in stored)
            for case_key, case_scope in (entry.split(":") for entry in available)
        )


def _compute_certain_keys(case: Case) -> list[GroupKey]:
    return [key for key in compute_group_keys(case) if not key.is_tentative]


def _format_key_scope(key: GroupKey) -> str:
    return f"{parse_key_id(key.token)}:{key.field if key.field.startswith(PUBLIC_FIELD) else PRIVATE_SCOPE}"


def _warn_if_unchecked(checked: dict[str, bool], datasets: Collection[str]) -> None:
    names = ", ".join(sorted(datasets))
    if not checked["images"]:
        warn_once(f"{names}: overlap cannot be checked in full, since the model does not record all its training data.")
    elif not checked["patients"]:
        warn_once(
            f"{names}: patients cannot be checked against the training data, only images. Their ids were hashed "
            f"with another key, or not stored. Set {KEY_VARIABLE} to the key file of the machine that hashed them."
        )


def _list_format_2_spellings(case: Case) -> set[str]:
    """Return the case's ids with every zero padding, since format 2 hashed them as they were written."""
    spellings = {fold_identifier(identifier.value) for identifier in list_identifiers(case)}
    numbers = [] if case.registry else [value.lstrip("0") for value in spellings if value.isdigit()]
    return spellings | {number.zfill(width) for number in numbers for width in range(1, MAX_PADDED_WIDTH + 1)}


@lru_cache(maxsize=2**16)
def _compute_format_2_entry(text: str, salt: str) -> str:
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', text.encode(), salt.encode(), FORMAT_2_ROUNDS, 12).hex()}"
