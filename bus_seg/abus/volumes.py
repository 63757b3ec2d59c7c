"""Records of a volume and its annotations, before any voxel is read."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from bus_seg.abus.grid import AXES
from bus_seg.core.boxes import Box3D
from bus_seg.core.case import Case
from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader
from bus_seg.io.files import make_unique_names
from bus_seg.io.tables import Row
from bus_seg.io.volumes import get_volume_name, list_volume_files, read_header
from bus_seg.storage.names import normalize_name

MASK_NAME = re.compile(r"(^|[_. -])(masks?|seg|segmentations?|labels?(tr|ts)?)($|[_. -])")
TDSC_FILE = re.compile(r"(DATA|MASK)_(\d+)\.nrrd", re.IGNORECASE)
TDSC_SPACING = (0.200, 0.073, 0.475674)  # its headers contain a placeholder


class MaskAlignment(StrEnum):
    """How a mask's voxels map to its volume's. The values are those of the manifest's `mask_alignment`."""

    AUTOMATIC = ""
    INDEX = "index"  # equal indices, whatever the headers say
    DIRECTION = "direction"  # by the headers' axis directions, whatever their origins


@dataclass(frozen=True)
class Annotation:
    """One lesion's box, with or without a mask, or else all lesions of a mask.

    Attributes:
        box: In the voxels of the volume's file.
        mask: The mask's file.
        location: The table and row, for error messages.
        attributes: The lesion's `pathology` and `birads`.
        covers_whole_mask: Whether the box must enclose all of the mask.
        mask_value: The voxel value of the lesion, or None for every positive value.
        mask_alignment: How the mask maps to the volume.
    """

    box: Box3D | None
    mask: Path | None
    location: str
    attributes: dict[str, str] = field(default_factory=dict)
    covers_whole_mask: bool = False
    mask_value: float | None = None
    mask_alignment: MaskAlignment = MaskAlignment.AUTOMATIC

    @property
    def edges(self) -> str:
        """The box as text, for comparisons and digests."""
        return str(None if self.box is None else self.box.edges)


@dataclass(frozen=True)
class Volume:
    """A volume's case, whose `image` is its path, and its annotations. A volume without any is lesion-free."""

    case: Case
    annotations: tuple[Annotation, ...]

    @property
    def axes(self) -> str:
        """The names of the file's i, j and k. See `Grid`."""
        return self.case.extra.get("axes", AXES)

    @property
    def files(self) -> list[Path]:
        """All files of the volume and its masks."""
        paths = [self.case.image, *(annotation.mask for annotation in self.annotations if annotation.mask)]
        return [Path(os.path.normpath(file)) for path in paths for file in list_volume_files(path)]

    def read_header(self) -> VolumeHeader:
        """Read the volume's header, with the manifest's spacing if it gives one."""
        row = Row(dict(self.case.extra), str(self.case.image))
        spacing = [row.get_number(f"spacing_{axis}") or 0 for axis in "ijk"]
        remedy = "Add the columns spacing_i, spacing_j and spacing_k (mm) to the manifest."
        return read_calibrated_header(self.case.image, spacing if any(spacing) else None, remedy)


def read_calibrated_header(path: Path, spacing: Sequence[float] | None, remedy: str) -> VolumeHeader:
    """Read a volume's header, which must end up with a spacing.

    Args:
        path: A volume's file, or a directory of DICOM slices.
        spacing: The mm per voxel along i, j and k, which override the file's.
        remedy: The end of the error message if there is no spacing.
    """
    header = read_header(path)
    if not spacing and not header.spacing:
        if not TDSC_FILE.fullmatch(path.name):
            raise InputError(f"{path}: has no voxel spacing, or the placeholder of 1 mm. {remedy}")
        spacing = TDSC_SPACING
    return replace(header, spacing=tuple(spacing[::-1])) if spacing else header


def make_volume_ids(paths: Sequence[Path]) -> list[str]:
    """Return a unique id for each volume: its name, with its directories in front where names repeat."""
    return make_unique_names([path.with_name(f"{get_volume_name(path)}.volume") for path in paths])


def parse_tdsc_number(volume_id: str) -> int | None:
    """Return the number by which the tables of TDSC-ABUS refer to a volume, such as 7 for DATA_007."""
    match = re.fullmatch(r"(?:DATA_)?(\d+)", volume_id, re.IGNORECASE)
    return int(match[1]) if match else None


def has_mask_name(path: Path, root: Path) -> bool:
    """Return whether the name of the file, or of one of its directories below `root`, marks it as a mask."""
    return any(MASK_NAME.search(normalize_name(part)) for part in path.relative_to(root).parts)
