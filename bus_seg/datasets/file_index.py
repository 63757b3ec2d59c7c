"""Resolves the cells of a table to files."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from pathlib import Path

from bus_seg.core.errors import InputError
from bus_seg.io.files import get_stem
from bus_seg.storage.names import normalize_name


class FileIndex:
    """Finds files by path, name or stem, regardless of slashes, letter case and the machine that listed them.

    Args:
        root: The directory that relative paths start from.
        files: The files that can be found.
    """

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root, self.files = root, set(files)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(self.files):
            names = {normalize_name(path.name), normalize_name(get_stem(path)), _strip_leading_zeros(get_stem(path))}
            for name in names | {f"{normalize_name(path.parent.name)}/{name}" for name in names}:
                self._by_name[name].append(path)

    def anchor_at_table(self, table: Path) -> FileIndex:
        """Return an index of the same files whose relative paths start from the directory of `table`."""
        index = copy(self)
        index.root = table.parent
        return index

    def find_candidates(self, cell: str) -> list[Path]:
        """Return the files that `cell` may denote."""
        path = Path(cell.strip().replace("\\", "/"))
        if self.root / path in self.files:
            return [self.root / path]
        candidates = self._by_name.get(normalize_name(f"{path.parent.name}/{path.name}".lstrip("/")), [])
        name = normalize_name(path.name)
        exact = [file for file in candidates if name in (normalize_name(file.name), normalize_name(get_stem(file)))]
        candidates = exact or candidates
        return [file for file in candidates if file.is_relative_to(self.root)] or candidates

    def find_file(self, cell: str) -> Path:
        """Return the file that `cell` denotes. If it is not in the index, return the path as written."""
        candidates = self.find_candidates(cell)
        if len(candidates) > 1:
            raise InputError(
                f"{self.root}: {cell!r} could be {candidates[0]} or {candidates[1]}. Give its directory in the table."
            )
        return candidates[0] if candidates else self.root / cell.strip().replace("\\", "/")


def _strip_leading_zeros(name: str) -> str:
    """Return the name as a spreadsheet saves it, which reads 000123 as a number."""
    return str(int(name)) if name.isascii() and name.isdigit() else normalize_name(name)
