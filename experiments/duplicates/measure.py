"""Measure the near-duplicate search on BUSI, BUS-UCLM and BrEaST."""

import argparse
import csv
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from bus_seg.duplicates.search import find_pairs
from bus_seg.duplicates.signatures import compute_signature

PATTERNS = {"BUSI": "* (*).png", "BUS-UCLM": "images/????_???.png", "BrEaST": "case???.png"}
Pairs = set[frozenset[str]]


def read_image(path: Path) -> np.ndarray:
    """Return the file as an H x W uint8 image."""
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)  # type: ignore[return-value]


def compute_signatures(items: Iterable, load: Callable[..., np.ndarray] = read_image) -> np.ndarray:
    """Return the signatures of the images that `load` makes from `items`."""
    with ThreadPoolExecutor(2) as pool:
        return np.stack(list(pool.map(lambda item: compute_signature(load(item)), items)))


@contextmanager
def measure_time(name: str) -> Iterator[None]:
    """Print the wall time, CPU time and peak memory of a block."""
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name}: {wall:.1f} s wall, {cpu:.1f} s CPU, peak memory {peak:.2f} GB")


def crop(image: np.ndarray, fraction: float) -> np.ndarray:
    """Return an off-centre crop with `fraction` of each side."""
    height, width = (int(side * fraction) for side in image.shape)
    top, left = (image.shape[0] - height) // 3, (image.shape[1] - width) * 2 // 3
    return image[top : top + height, left : left + width]


def shrink(image: np.ndarray, factor: float) -> np.ndarray:
    """Return the image scaled by `factor`."""
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Return the image after JPEG compression."""
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)  # type: ignore[return-value]


def annotate(image: np.ndarray) -> np.ndarray:
    """Return the image with text, a ruler, calipers and a box."""
    annotated = cv2.resize(image, (640, 480), interpolation=cv2.INTER_AREA)
    for y, text in [(25, "GENERAL HOSPITAL L12-5 38Hz"), (430, "RT BREAST 10:00 3 CM FN"), (465, "1.24 cm  0.87 cm")]:
        cv2.putText(annotated, text, (15, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2, cv2.LINE_AA)
    for y in range(20, 480, 40):
        cv2.line(annotated, (622, y), (638, y), 255, 2)
    for point in [(200, 200), (400, 220), (300, 140), (310, 300)]:
        cv2.drawMarker(annotated, point, 255, cv2.MARKER_CROSS, 16, 2)
    return cv2.rectangle(annotated, (130, 100), (480, 350), 255)


def embed_in_screen(image: np.ndarray) -> np.ndarray:
    """Return the image inside a screen full of text."""
    screen = np.full((768, 1024), 12, np.uint8)
    for row, line in enumerate(np.random.default_rng(0).choice(list("ABDEGHKMR 0123456789"), (32, 110))):
        cv2.putText(screen, "".join(line), (5, 20 + 24 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.55, 220, 1, cv2.LINE_AA)
    screen[130:630, 190:840] = cv2.resize(image, (650, 500), interpolation=cv2.INTER_AREA)
    return screen


EDITS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cropped to 70% of each side": lambda image: crop(image, 0.7),
    "cropped to 50% of each side": lambda image: crop(image, 0.5),
    "shrunk to 40%": lambda image: shrink(image, 0.4),
    "squeezed to 256 x 256": lambda image: cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA),
    "JPEG quality 20": lambda image: compress_jpeg(image, 20),
    "gamma 1.8": lambda image: (255 * (image / 255) ** 1.8).astype(np.uint8),
    "text, ruler, calipers and box": annotate,
    "inside a screen full of text": embed_in_screen,
    "cropped, dimmed, annotated, shrunk, JPEG": lambda image: compress_jpeg(
        shrink(annotate(crop(image, 0.8) // 2), 0.6), 60
    ),
    "mirrored": np.fliplr,
    "a quarter turn": np.rot90,
    "upside down, cropped to 80%, JPEG": lambda image: compress_jpeg(crop(np.flipud(image), 0.8), 60),
}


def list_pairs_within(groups: Iterable[Iterable[str]]) -> Pairs:
    """Return all pairs of names that share a group."""
    return {frozenset(pair) for group in groups for pair in combinations(group, 2)}


def score_busi(paths: list[Path], pairs: np.ndarray, key_file: Path) -> None:
    """Print recall and precision against the published list of duplicates."""
    with key_file.open(encoding="utf-8-sig") as file:
        key = list_pairs_within(row["Filename"].strip("{}").split("&") for row in csv.DictReader(file, delimiter=";"))
    direct = {frozenset((paths[i].stem, paths[j].stem)) for i, j in pairs}
    groups = DisjointSet(path.stem for path in paths)
    for pair in direct:
        groups.merge(*pair)
    for name, found in [("direct", direct), ("implied by groups", list_pairs_within(groups.subsets()))]:
        hits = len(found & key)
        print(f"BUSI, {name}: recall {hits / len(key):.3f} ({hits}/{len(key)}), precision {hits / len(found):.3f}")
        print("  missed:", sorted(map(sorted, key - found)), "extra:", sorted(map(sorted, found - key)))


def check_scanners(paths: dict[str, list[Path]], signatures: dict[str, np.ndarray]) -> None:
    """Print the pairs within BUS-UCLM and BrEaST, and between datasets."""
    patients = [path.stem[:4] for path in paths["BUS-UCLM"]]
    linked = [(patients[i], patients[j]) for i, j in find_pairs(signatures["BUS-UCLM"])]
    print(f"BUS-UCLM: {len(linked)} pairs; across patients:", dict(Counter((a, b) for a, b in linked if a != b)))
    print(f"BrEaST: {len(find_pairs(signatures['BrEaST']))} pairs")
    for first, second in combinations(signatures, 2):
        print(f"{first} with {second}: {len(find_pairs(signatures[first], signatures[second]))} pairs")


def check_edits(paths: dict[str, list[Path]]) -> None:
    """Print the recall for each edit. With one image per patient, any pair but an image and its copy is false."""
    uclm = {path.stem[:4]: path for path in paths["BUS-UCLM"] if not path.stem.startswith("CHCO")}
    selected_paths = [*uclm.values(), *paths["BrEaST"]]
    originals = compute_signatures(selected_paths)
    for name, edit in EDITS.items():
        copies = compute_signatures(map(read_image, selected_paths), edit)
        pairs = find_pairs(originals, copies)
        found = int((pairs[:, 0] == pairs[:, 1]).sum())
        print(
            f"{name}: {found}/{len(selected_paths)} found, {len(pairs) - found + len(find_pairs(copies))} false pairs"
        )


def main() -> None:
    """Run all measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="directory holding the three unpacked datasets")
    parser.add_argument("key", type=Path, help="BUSI's published list of duplicates (CSV)")
    args = parser.parse_args()
    paths = {name: sorted(args.data_dir.rglob(pattern)) for name, pattern in PATTERNS.items()}
    print({name: len(files) for name, files in paths.items()})
    with measure_time("BUSI"):
        busi = compute_signatures(paths["BUSI"])
        pairs = find_pairs(busi)
    score_busi(paths["BUSI"], pairs, args.key)
    check_scanners(
        paths,
        {
            "BUSI": busi,
            "BUS-UCLM": compute_signatures(paths["BUS-UCLM"]),
            "BrEaST": compute_signatures(paths["BrEaST"]),
        },
    )
    check_edits(paths)


if __name__ == "__main__":
    main()
