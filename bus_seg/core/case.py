"""Records that describe a dataset and its images, before any pixel is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

LESION = "lesion"
NORMAL = "normal"
UNCLASSIFIED = "unclassified"  # a lesion that a multi-class task ignores
BENIGN, MALIGNANT = PATHOLOGIES = "benign", "malignant"
MAX_SPACING_MM = 5  # a larger value was given in another unit

Shape = tuple[int, int]  # height, width
Spacing = tuple[float, float]  # mm between rows, mm between columns


class Region(NamedTuple):
    """Annotated pixels of one class.

    Attributes:
        name: Class name, or None for ignored pixels.
        mask: H x W boolean mask.
        is_single_lesion: Whether the mask is one lesion. Otherwise each connected component is one.
        placement: Position of the mask in patient space, if its file has one; see `io.planes.Plane`.
    """

    name: str | None
    mask: np.ndarray
    is_single_lesion: bool = False
    placement: np.ndarray | None = None


class MaskSource(Protocol):
    """A frozen dataclass that rasterises the annotations of one file."""

    @property
    def path(self) -> Path:
        """The annotation file."""

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the regions, at their own size if the file declares one, and otherwise at `shape`."""


class IdentifierSource(StrEnum):
    """The origin of an identifier."""

    LAYOUT = auto()  # `Case.patient`, as a layout function sets it
    PATIENT_COLUMN = auto()
    RECORD_COLUMN = auto()  # a study, accession or lesion number
    DICOM_PATIENT = auto()
    DICOM_NAME = auto()
    DICOM_ACCESSION = auto()
    DICOM_STUDY = auto()
    DIRECTORY = auto()
    FILE_NAME = auto()
    VIEW_NAME = auto()  # the part of a name that the views of one patient share
    SCAN_NAME = auto()  # the part of a name that copies or frames of one scan share
    PSEUDONYM = auto()  # a keyed hash of any of the above, from a table that bus_seg wrote


class Identifier(NamedTuple):
    """A value that places the cases that share it in one group.

    Attributes:
        source: Where the value was found.
        value: The value as written there.
        column: The table column, for a column source. For a pseudonym, the field that it was computed from.
        is_tentative: Whether the value may not identify a patient. Two tentative identifiers never match.
    """

    source: IdentifierSource
    value: str
    column: str = ""
    is_tentative: bool = False


@dataclass(frozen=True)
class Case:
    """One image, as its dataset describes it. An annotated case without `masks` is normal.

    Attributes:
        id: Unique name within the dataset, by default the file stem.
        image: The image file.
        masks: Sources of the ground truth.
        label: Image-level label, such as benign, malignant or normal.
        patient: The primary patient id.
        spacing: Pixel spacing in mm, between rows and between columns.
        extra: Further table columns, by name.
        dataset: Name of the dataset.
        is_annotated: Whether ground truth exists. Other cases are only grouped, never trained on or scored.
        subset: The subset in the dataset's predefined split.
        identifiers: All identifiers that were found, beside `patient`.
        registry: The public dataset whose numbering `patient` follows; empty for the user's own data.
        alias: The name that `predict` gives the image, where that reveals the patient and so differs from `id`.
        folds: The zero-based test fold in the publisher's cross-validation, by number of folds.
    """

    id: str
    image: Path
    masks: tuple[MaskSource, ...] = ()
    label: str | None = None
    patient: str | None = None
    spacing: Spacing | None = None
    extra: Mapping[str, str] = field(default_factory=dict)
    dataset: str = ""
    is_annotated: bool = True
    subset: str | None = None
    identifiers: tuple[Identifier, ...] = ()
    registry: str = ""
    alias: str = ""
    folds: Mapping[int, int] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """A name that is unique across datasets."""
        return f"{self.dataset}/{self.id}"


class CheckedCase(Protocol):
    """A case whose annotation has been read."""

    @property
    def case(self) -> Case:
        """The case."""

    @property
    def has_lesion(self) -> bool:
        """Whether its ground truth contains a lesion."""


@dataclass
class Dataset:
    """The cases under one directory.

    Attributes:
        name: Name in results and logs.
        root: The directory.
        cases: The annotated cases.
        classes: Default foreground classes.
        published_counts: Number of images per label in the publication, for a public dataset.
        problems: Error messages, which stop every command except the audit.
        notes: Messages that are only reported.
        unannotated_cases: Images without ground truth.
        excluded_files: The reason for each unused file under `root`.
        tables: The files that describe the cases.
    """

    name: str
    root: Path
    cases: list[Case]
    classes: tuple[str, ...] = (LESION,)
    published_counts: Mapping[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unannotated_cases: list[Case] = field(default_factory=list)
    excluded_files: dict[Path, str] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Case:
        return self.cases[index]

    @property
    def is_simulated(self) -> bool:
        """Whether any case comes from the simulator."""
        return any(case.extra.get("simulated") == "yes" for case in self.cases)
