"""Decoding of MP4, QuickTime and AVI clips."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from bus_seg.core.errors import InputError
from bus_seg.io.images import check_frame_count, check_size

QUICKTIME_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
FRAME_COUNT_TOLERANCE = 2  # a container's count can include frames that are never shown
FRAME_RATE_TOLERANCE = 0.1  # the shown part of a trimmed clip may have a lower frame rate than the whole


def open_video(path: Path) -> Iterator[np.ndarray]:
    """Return an iterator that decodes the clip at `path` to H x W uint8 frames, and raises if it ends early."""
    if not path.is_file():
        raise InputError(f"{path}: does not exist. Check the path, or restore the file.")
    with path.open("rb") as file:
        start = file.read(12)
    # FFmpeg detects the format by content, and would follow a playlist under this name to other files or hosts.
    is_clip = start[4:8] in QUICKTIME_BOXES or (start[:4], start[8:]) == (b"RIFF", b"AVI ")
    capture = cv2.VideoCapture(str(path.absolute())) if is_clip else None
    if not capture or not capture.isOpened():
        raise InputError(f"{path}: is not a readable MP4 or AVI clip. Copy it again, or convert it to H.264 or MJPEG.")
    properties = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_COUNT)
    width, height, frame_count = (int(capture.get(name)) for name in properties)
    check_size(width, height, path)
    check_frame_count(frame_count, path)
    return _iter_frames(capture, frame_count, path)


def _iter_frames(capture: cv2.VideoCapture, stored_count: int, path: Path) -> Iterator[np.ndarray]:
    count = 0
    try:
        while (frame := capture.read()[1]) is not None:
            check_frame_count(count := count + 1, path)
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    finally:
        capture.release()
    if count < max(stored_count - FRAME_COUNT_TOLERANCE, 1):
        with path.open("rb") as file:
            expected_count = _estimate_shown_fraction(file, path.stat().st_size) * stored_count
        if count < max(expected_count - FRAME_COUNT_TOLERANCE, 1):
            raise InputError(f"{path}: ends after {count} of its {stored_count} frames. Copy it again.")


def _estimate_shown_fraction(file: BinaryIO, size: int) -> float:
    """Return a lower bound on the fraction of a container's frames that an intact file shows."""
    start = file.read(8)
    if start[:4] == b"RIFF":  # AVI counts the dropped frames of a capture too, so only the file's size can tell
        return 0.0 if int.from_bytes(start[4:], "little") + 8 == size else 1.0
    # Trimming without re-encoding keeps the frames from the previous key frame on, and hides them by an edit list.
    try:
        movie = next(_find_boxes(file, (0, size), b"moov"))
        for track in _find_boxes(file, movie, b"trak"):
            if _read_box(file, track, b"mdia", b"hdlr")[8:12] == b"vide":
                movie_scale, _ = _parse_duration(_read_box(file, movie, b"mvhd"))
                scale, duration = _parse_duration(_read_box(file, track, b"mdia", b"mdhd"))
                edits = _read_box(file, track, b"edts", b"elst")
                shown_duration = sum(
                    min(length * scale / movie_scale or duration, duration - offset)
                    for length, offset in struct.iter_unpack(">Qq4x" if edits[0] else ">Ii4x", edits[8:])
                    if offset >= 0
                )
                fraction = shown_duration / duration
                return fraction - min(FRAME_RATE_TOLERANCE * fraction, 1 - fraction)
    except StopIteration, struct.error, ZeroDivisionError, IndexError:  # no edit list
        pass
    return 1.0


def _find_boxes(file: BinaryIO, span: tuple[int, int], box_type: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of the content of each ISO base media box of `box_type` within a byte `span`."""
    position, end = span
    while position < end:
        file.seek(position)
        size, found_type = struct.unpack(">I4s", file.read(8))
        size = int.from_bytes(file.read(8)) if size == 1 else size or end - position
        if found_type == box_type:
            yield file.tell(), min(position + size, end)
        position += max(size, 8)


def _read_box(file: BinaryIO, span: tuple[int, int], *box_types: bytes) -> bytes:
    for box_type in box_types:
        span = next(_find_boxes(file, span, box_type))
    file.seek(span[0])
    return file.read(span[1] - span[0])


def _parse_duration(header: bytes) -> tuple[int, int]:
    """Return the time scale and the duration in an `mvhd` or `mdhd` box, whose first byte is its version."""
    scale, duration = struct.unpack_from(">20xIQ" if header[0] else ">12xII", header)
    return scale, duration
