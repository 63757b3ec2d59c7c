"""Measure find_scan_area and remove_marks on BUSI, BUS-UCLM and BrEaST, mostly as percentages of images.

python experiments/cleaning/check.py DATA_DIR
"""

import argparse
import csv
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from bus_seg.transforms.cleaning import find_scan_area, remove_marks


def list_cases(data: Path) -> Iterator[tuple[str, Path, list[Path]]]:
    """Yield the subset, image and masks of each case of the datasets that `data` contains."""
    for path in sorted(data.rglob("* (*).png")):
        yield "BUSI", path, sorted(path.parent.glob(f"{path.stem}_mask*.png"))
    for path in sorted(data.rglob("case???.png")):
        yield "BrEaST", path, sorted(path.parent.glob(f"{path.stem}_*.png"))
    for info in data.rglob("INFO.csv"):
        for row in csv.DictReader(info.read_text(encoding="utf-8-sig").splitlines(), delimiter=";"):
            subset = "UCLM marks" if row["Marks"] == "Yes" else "UCLM no marks"
            yield subset, info.parent / "images" / row["Image"], [info.parent / "masks" / row["Image"]]


def read_grayscale(path: Path) -> np.ndarray:
    """Read an image as uint8 intensities."""
    return cv2.cvtColor(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2GRAY)


def simulate_screen(rng: np.random.Generator, scan: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return the scan inside a synthetic scanner screen, JPEG-compressed half of the time, and its left and top."""
    height, width = scan.shape
    top, bottom, left, right = rng.integers([70, 50, 110, 80], [140, 120, 240, 200]).tolist()
    frame = np.full((top + height + bottom, left + width + right), rng.choice([0, 0, 0, 16]), np.uint8)
    frame[: rng.choice([50, top])] = rng.choice([frame[0, 0], 60])
    labels = [("GENERAL HOSPITAL  ID 004217  12:41:07  MI 1.2", 10, 30), ("LT BREAST 2:00", left, top + height + 35)]
    for text, x, y in labels + [("Gn 60 dB", 8, top + 22 * line) for line in range(1, 9)]:
        cv2.putText(frame, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.55, 230, 1, cv2.LINE_AA)
    frame[top : top + height : 40, left + width + 8 : left + width + 16] = 220
    frame[top : top + 150, -45:-25] = np.linspace(255, 0, 150)[:, None]
    cv2.circle(frame, (40, len(frame) - 40), 22, 180, cv2.FILLED)
    frame[top : top + height, left : left + width] = scan
    if rng.random() < 0.5:
        frame = cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 90])[1], cv2.IMREAD_GRAYSCALE)
    return frame, left, top


def count_cropped_lesion_pixels(lesion: np.ndarray, box: np.ndarray) -> int:
    """Count the pixels of a boolean mask that lie outside `box` (x0, y0, x1, y1)."""
    x0, y0, x1, y1 = np.maximum(box, 0)
    return int(lesion.sum() - lesion[y0:y1, x0:x1].sum())


def measure_image(rng: np.random.Generator, image: np.ndarray, lesion: np.ndarray) -> dict[str, float]:
    """Return one image's value for each row of the printed table."""
    height, width = image.shape
    start = time.process_time()
    box = np.array(find_scan_area(image))
    middle = time.process_time()
    changed = remove_marks(image) != image
    end = time.process_time()
    frame, left, top = simulate_screen(rng, image)
    framed = np.array(find_scan_area(frame)) - [left, top, left, top]
    error = np.abs(framed - [0, 0, width, height])
    # Unmarked images too have a logo at the top and, in BUS-UCLM, a text cursor and a pictogram at the bottom.
    inner = changed[35:-25].copy()
    inner[-75:, -100:] = False
    return {
        "scan: cropped, %": 100 * (box != [0, 0, width, height]).any(),
        "scan: loses lesion pixels, %": 100 * (count_cropped_lesion_pixels(lesion, box) > 0),
        "screen: all sides within 8 px, %": 100 * (error.max() <= 8),
        "screen: top and sides within 8 px, %": 100 * (error[:3].max() <= 8),
        "screen: loses lesion pixels, %": 100 * (count_cropped_lesion_pixels(lesion, framed) > 0),
        "marks: changed away from logos, %": 100 * inner.any(),
        "marks: lesion changed, %": 100 * (changed & lesion).any(),
        "marks: pixels changed, %": 100 * changed.mean(),
        "scan_area, ms": 1000 * (middle - start),
        "remove_marks, ms": 1000 * (end - middle),
    }


def main() -> None:
    """Print the mean measurements of each subset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    data = parser.parse_args().data_dir
    cv2.setNumThreads(1)
    rng = np.random.default_rng(0)
    results = defaultdict(list)
    for subset, path, masks in list_cases(data):
        image = read_grayscale(path)
        lesion = np.zeros(image.shape, bool)
        for mask in masks:
            lesion |= cv2.resize(read_grayscale(mask), image.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
        results[subset].append(measure_image(rng, image, lesion))
    if not results:
        parser.error(f"{data} contains none of BUSI, BUS-UCLM and BrEaST")
    print(" " * 42 + "".join(f"{f'{subset} ({len(rows)})':>21}" for subset, rows in results.items()))
    for name in results[subset][0]:
        print(f"{name:42}" + "".join(f"{np.mean([row[name] for row in rows]):21.2f}" for rows in results.values()))


if __name__ == "__main__":
    main()
