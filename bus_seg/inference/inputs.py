"""Discovery of the input files of `predict`, and of their metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bus_seg.core.case import Case
from bus_seg.core.errors import InputError
from bus_seg.datasets.scan_metadata import describe_scans
from bus_seg.io.files import summarize_reasons
from bus_seg.io.inventory import RESULTS, Inventory, describe_unused_file
from bus_seg.storage.outputs import OutputManifest

MASKS = "masks"


@dataclass(frozen=True)
class Inputs:
    """Holds the files to predict.

    Args:
        paths: Absolute paths of the images and clips.
        explicit_paths: The paths that the user named individually, which are predicted even if they look like masks.
        cases: For each path, its patient, label and spacing as its directory's tables give them.
        excluded: The reason for each other file in the named directories.
    """

    paths: list[Path]
    explicit_paths: set[Path]
    cases: dict[Path, Case]
    excluded: dict[Path, str]

    @classmethod
    def find(cls, arguments: Sequence[str | Path], with_spacing: bool = True) -> Inputs:
        """Return the named files, and the images and clips under the named directories.

        Args:
            arguments: Paths of files and directories.
            with_spacing: Whether the spacing in the tables is needed, so that an invalid one is an error.
        """
        paths, explicit_paths, directories, excluded = list[Path](), set[Path](), list[Path](), dict[Path, str]()
        for path in (Path(argument).expanduser().absolute() for argument in arguments):
            if path.is_dir():
                scans, reasons = _list_scans(path)
                directories.append(path)
                paths += scans
                excluded |= reasons
            else:
                paths.append(path)
                explicit_paths.add(path)
        paths = list({path.resolve(): path for path in paths}.values())
        metadata = describe_scans(paths, directories, with_spacing)
        used = {*paths, *metadata.tables}
        return cls(
            paths, explicit_paths, metadata.cases, {path: excluded[path] for path in excluded if path not in used}
        )


def _list_scans(directory: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the images and clips under `directory`, and the reason for excluding each other file."""
    inventory, manifest = Inventory.from_directory(directory), OutputManifest.read(directory)
    excluded = inventory.excluded | dict.fromkeys([*inventory.masks, *inventory.dicom_segs], MASKS)
    excluded |= {path: describe_unused_file(path) for path in inventory.other_files}
    excluded |= {directory / name: RESULTS for name in manifest.files if manifest.get_kind(directory, name)}
    paths = sorted(path for path in (*inventory.scans, *inventory.clips) if path not in excluded)
    if not paths:
        content = f" It has {summarize_reasons(excluded)}." if excluded else ""
        raise InputError(f"{directory}: holds no scans.{content} Give images, DICOM files or clips.")
    return paths, excluded
