import struct

import cv2
import pytest

from bus_seg import InputError
from bus_seg.io.scans import open_scan
from tests.support import make_speckle


def write_clip(path, codec):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (80, 60), isColor=False)
    for seed in range(30):
        writer.write(make_speckle(seed))
    writer.release()
    return bytearray(path.read_bytes())


@pytest.mark.parametrize(("first_frame", "frame_count"), [(8, 22), (0, 20), (5, 15)])
def test_mp4_trimmed_by_edit_list_gives_shown_frames(tmp_path, first_frame, frame_count):
    content = write_clip(path := tmp_path / "clip.mp4", "mp4v")
    movie_scale, media_scale = (
        struct.unpack_from(">I", content, content.rindex(b) + 16)[0] for b in (b"mvhd", b"mdhd")
    )
    edit = (frame_count * movie_scale // 10, first_frame * media_scale // 10)
    struct.pack_into(">Ii", content, content.rindex(b"elst") + 12, *edit)
    path.write_bytes(content)
    assert len(list(open_scan(path).frames)) == frame_count


@pytest.mark.parametrize(("name", "codec"), [("clip.mp4", "mp4v"), ("clip.avi", "MJPG")])
def test_incomplete_clip_is_rejected(tmp_path, name, codec):
    content = write_clip(path := tmp_path / name, codec)
    middle = len(content) // 2
    index_start = content.rfind(b"moov") - 4
    path.write_bytes(
        content[:middle].ljust(index_start, b"\0") + content[index_start:] if codec == "mp4v" else content[:middle]
    )
    with pytest.raises(InputError, match=r"ends after \d+ of its 30 frames"):
        list(open_scan(path).frames)
