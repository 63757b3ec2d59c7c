"""Incremental, atomic writing of `predict`'s results into a directory that may hold earlier results."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bus_seg.datasets.case_table import CASE_TABLE, CASE_TABLE_COLUMNS
from bus_seg.io.annotations.writers import COCO_FILE, SUFFIXES, EncodedAnnotation, build_coco_file
from bus_seg.io.files import make_unique_names
from bus_seg.io.tables import format_table, read_result_rows
from bus_seg.storage.names import normalize_name
from bus_seg.storage.outputs import OutputDirectory

IMAGES_TABLE, LESIONS_TABLE = "images.csv", "lesions.csv"
TABLE_COLUMNS = {
    IMAGES_TABLE: ("id", "file", "frame", "found", "confidence", "doubt"),
    LESIONS_TABLE: ("id", "file", "frame", "lesion", "confidence", "class", "x0", "y0", "x1", "y1"),
    CASE_TABLE: CASE_TABLE_COLUMNS,
}
SHARED_FILES = {*TABLE_COLUMNS, COCO_FILE, "classes.csv", "_classes.csv"}
OVERLAY_FILE = "overlays/{}_overlay.jpg"
FRAME_SUFFIX = re.compile(r"_frame(\d{4,})$")
SAVE_INTERVAL_SECONDS = 1.0
MAX_UNSAVED_BYTES = 200_000_000


def format_stem(name: str, frame_index: int | None) -> str:
    """Return the stem of the output files for an input's `name`, or for one frame of a clip."""
    return name if frame_index is None else f"{name}_frame{frame_index:04d}"


@dataclass(frozen=True)
class FrameOutput:
    """Holds everything that is written for one image or frame.

    Args:
        name: Unique name of the input file, which is the `id` of its rows.
        frame_index: Index of the frame in its clip, or None for a single-frame image.
        annotation: Encoded annotation, with the overlay among its files.
        rows: Rows for each of the tables.
    """

    name: str
    frame_index: int | None
    annotation: EncodedAnnotation
    rows: dict[str, list[dict[str, Any]]]


class PredictionWriter:
    """Buffers results and saves each frame's files together with its rows. Other processes may write concurrently.

    Args:
        directory: Output directory.
        format: Annotation format, a key of `SUFFIXES`.
    """

    def __init__(self, directory: str | Path, format: str) -> None:
        self.output, self.format = OutputDirectory(directory, "prediction", TABLE_COLUMNS), format
        self.unsaved: list[FrameOutput] = []
        self.unsaved_bytes, self.next_save_time = 0, 0.0
        self.owners: dict[str, str] = {}  # The input name that each normalized output stem belongs to.
        self.unconfirmed_stems: dict[str, set[str]] = defaultdict(set)  # Saved earlier and not yet replaced, by name.
        self.stale_stems: dict[str, str] = {}  # The input name of each stem whose results the next save removes.

    def claim_names(self, paths: Sequence[Path]) -> list[str]:
        """Return a unique name for each input and record it, after checking that no user's file would be replaced."""
        output, suffix = self.output, SUFFIXES[self.format]
        with output.acquire_lock():
            names = output.assign_names(paths, make_unique_names(paths))
            claimed = set(map(normalize_name, names))
            pattern = re.compile(rf"(?:overlays/)?(.*?)(?:_frame\d{{4,}})?(?:_overlay\.jpg|{re.escape(suffix or '/')})")
            existing = (path for glob in ("*", "overlays/*") for path in output.path.glob(glob))
            matches = (pattern.fullmatch(path.relative_to(output.path).as_posix()) for path in existing)
            replaced = [match[0] for match in matches if match and normalize_name(match[1]) in claimed]
            output.check_replaceable([*replaced, *([] if suffix else [COCO_FILE])])
            output.write({}, durable=False)
            self._index_saved_stems()
        self.next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        return names

    def claim_stem(self, name: str, frame_index: int | None) -> bool:
        """Reserve the output stem of a frame for `name`, and return False if another input has it."""
        return self.owners.setdefault(normalize_name(format_stem(name, frame_index)), name) == name

    def add_frame(self, frame: FrameOutput) -> None:
        """Buffer a frame whose stem was claimed, and save if the buffer is old or large."""
        self.unconfirmed_stems[frame.name].discard(format_stem(frame.name, frame.frame_index))
        self.unsaved.append(frame)
        self.unsaved_bytes += sum(map(len, frame.annotation.files.values()))
        if time.monotonic() > self.next_save_time or self.unsaved_bytes > MAX_UNSAVED_BYTES:
            self.save()

    def finish_input(self, name: str) -> None:
        """Mark the earlier results of `name` that were not replaced, such as a longer clip's frames, for removal."""
        self.stale_stems |= dict.fromkeys(self.unconfirmed_stems.pop(name, ()), name)

    def save(self) -> None:
        """Write the buffered frames and remove the stale ones, in one transaction."""
        start, frames, stale_stems = time.monotonic(), self.unsaved, self.stale_stems
        self.unsaved, self.unsaved_bytes, self.stale_stems = [], 0, {}
        if frames or stale_stems:
            with self.output.acquire_lock():
                removable = self._find_removable_files(stale_stems)
                stale_files = [name for names in removable.values() for name in names]
                files = self._merge_tables(frames, stale_stems, removable.keys())
                coco_path = self.output.path / COCO_FILE
                if self.format == "coco":
                    entries = [frame.annotation.coco for frame in frames if frame.annotation.coco]
                    files[COCO_FILE] = build_coco_file(entries, coco_path, stale_files)
                elif coco_path.exists():  # That file still refers to its copies of the images.
                    stale_files = [name for name in stale_files if not name.startswith("images/")]
                files |= {name: content for frame in frames for name, content in frame.annotation.files.items()}
                self.output.write(files, stale_files, durable=False)
        # Saving takes longer as the tables grow, so it is limited to a tenth of the time.
        self.next_save_time = time.monotonic() + max(SAVE_INTERVAL_SECONDS, 10 * (time.monotonic() - start))

    def _index_saved_stems(self) -> None:
        for row in read_result_rows(self.output.path / IMAGES_TABLE):
            name, clip_stem = row["id"], format_stem(row["id"], int(row["frame"]))
            # Frame 0 is either a single-frame image or the first frame of a clip.
            is_clip = row["frame"] != "0" or OVERLAY_FILE.format(name) not in self.output.manifest.files
            stem = clip_stem if is_clip else name
            self.owners[normalize_name(stem)] = name
            self.unconfirmed_stems[name].add(stem)

    def _find_removable_files(self, stale_stems: Collection[str]) -> dict[str, list[str]]:
        """Return the files of each stale frame, in any format, unless the user has edited one of them."""
        suffixes = "|".join(re.escape(suffix) for suffix in ("_overlay.jpg", ".nii.gz", *SUFFIXES.values()) if suffix)
        pattern, output = re.compile(rf"(?:overlays/|images/)?(.*?)(?:{suffixes}|\.\w+)"), self.output
        files_by_stem: dict[str, list[str]] = {stem: [] for stem in stale_stems}
        for name in output.manifest.files.keys() - SHARED_FILES if stale_stems else ():
            if (match := pattern.fullmatch(name)) and match[1] in stale_stems:
                files_by_stem[match[1]].append(name)

        def is_edited(name: str) -> bool:
            return (output.path / name).exists() and not output.manifest.get_kind(output.path, name)

        return {stem: names for stem, names in files_by_stem.items() if not any(map(is_edited, names))}

    def _merge_tables(
        self, frames: Sequence[FrameOutput], stale_stems: dict[str, str], removed_stems: Collection[str]
    ) -> dict[str, bytes]:
        """Return each table with the rows of `frames` in place of their earlier rows, and without stale rows."""
        replaced_stems = {*removed_stems, *(format_stem(frame.name, frame.frame_index) for frame in frames)}
        replaced_frames = {(frame.name, frame.frame_index or 0) for frame in frames}
        for stem, name in stale_stems.items():
            # The rows of frame 0 are replaced already, also if an image has become a clip or the reverse.
            if stem != name and (match := FRAME_SUFFIX.search(stem)) and int(match[1]):
                replaced_frames.add((name, int(match[1])))
        tables = {}
        for table, columns in TABLE_COLUMNS.items():
            rows = read_result_rows(self.output.path / table)
            if table == CASE_TABLE:
                rows = [row for row in rows if row["id"] not in replaced_stems]
            else:
                rows = [row for row in rows if (row["id"], int(row["frame"])) not in replaced_frames]
            tables[table] = format_table([*rows, *(row for frame in frames for row in frame.rows[table])], columns)
        return {table: text.encode() for table, text in tables.items()}
