"""`bus-seg froc`: scores any tool's 3D boxes by the same rules as a run's."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bus_seg.abus.lesions import GroundTruthLesion, read_lesions
from bus_seg.abus.manifest import ALIASES, read_manifest
from bus_seg.abus.results import RESULT_FILES, DetectionResults
from bus_seg.abus.volume_ids import VolumeIdResolver
from bus_seg.abus.volumes import Volume
from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.datasets.groups import join_groups
from bus_seg.datasets.subsets import TEST
from bus_seg.io.box_tables import BOX_ALIASES, read_box
from bus_seg.io.tables import TABLE_SUFFIXES, MissingColumnError, Row, read_list, read_result_rows, read_table
from bus_seg.metrics.froc import ALL_STAGES
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.outputs import OutputDirectory

DETECTION_ALIASES = {"volume": ALIASES["volume"], "probability": ("score", "confidence"), **BOX_ALIASES}


def froc(
    truth: str | Path, detections: str | Path, out: str | Path, rule: str = "iou", volumes: str | Path | None = None
) -> dict[str, Any]:
    """Score a table of detections, write the result files, and return the summary.

    Args:
        truth: The ground truth: a manifest, or a table of boxes from TDSC-ABUS.
        detections: A table with a volume, a box and a probability in each row.
        out: The output directory.
        rule: The hit rule: iou, centre or tdsc.
        volumes: Volumes to count, which are lesion-free unless `truth` lists them: a file of ids, or ids with commas.
    """
    output, results = OutputDirectory(out, "scores", RESULT_FILES), DetectionResults(rule)
    truth, detections = Path(truth).expanduser(), Path(detections).expanduser()
    annotated = {volume.case.alias or volume.case.id: volume for volume in read_manifest(truth)}
    processed_rows = _read_processed_volumes(detections)
    resolver = VolumeIdResolver(
        {volume_id: volume.case.image for volume_id, volume in annotated.items()},
        {row["id"]: Path(row["file"]) for row in processed_rows},
    )
    listed_ids = set(map(resolver.resolve, _read_listed_volumes(volumes)))
    slice_counts = {resolver.resolve(row["id"]): row["slices"] for row in processed_rows}
    boxes = _read_detections(detections, resolver)
    if unknown := sorted({*boxes, *slice_counts} - {*annotated, *listed_ids}):
        raise InputError(
            f"{detections}: covers {len(unknown)} volumes, such as {unknown[0]!r}, that {truth} does not list, so they "
            "are lesion-free or unannotated. Annotate them there, or list the lesion-free ones with --volumes."
        )
    if slice_counts and (skipped := sorted(set(annotated) - {*slice_counts, *boxes, *listed_ids})):
        raise InputError(
            f"{truth}: lists {len(skipped)} volumes, such as {skipped[0]!r}, that `detect` did not process. Run it on "
            "them, or list them with --volumes to count their lesions as missed."
        )
    volume_ids = sorted({*annotated, *listed_ids})
    _check_saved_results(output, volume_ids)
    groups = dict(zip(annotated, join_groups([volume.case for volume in annotated.values()]).names, strict=True))
    for volume_id in volume_ids:
        volume = annotated.get(volume_id)
        row: dict[str, Any] = {"id": volume_id, "split": TEST, "group": groups.get(volume_id, volume_id).lstrip("/")}
        row |= {name: volume and volume.case.extra.get(name) for name in ("site", "view")}
        lesions = _read_ground_truth_lesions(volume) if volume else []
        row["slices"] = slice_counts.get(volume_id)
        results.add(row, lesions, {ALL_STAGES: Box3D.concatenate(boxes.get(volume_id, []))})
    if not results.lesions:
        raise InputError(f"{truth}: contains no lesion. Give boxes as i0 to k1, or in the columns of TDSC-ABUS.")
    metadata = {
        "model": detections.stem,
        "simulated": any(volume.case.extra.get("simulated") == "yes" for volume in annotated.values()),
        "variants": [ALL_STAGES],
        "fingerprint": compute_digest([volume_ids, results.lesions])[:16],
        "overlap_checked": {"images": False, "patients": False},  # the detector's training data is unknown
    }
    summary, files = results.serialize(metadata)
    output.replace(files)
    return summary


def _check_saved_results(output: OutputDirectory, volume_ids: Collection[str]) -> None:
    saved_ids = {row["id"] for row in read_result_rows(output.path / "cases.csv")}
    if saved_ids and saved_ids.isdisjoint(volume_ids):
        raise InputError(
            f"{output.path}: contains scores of other data, such as {min(saved_ids)!r}. Choose another --out."
        )


def _read_ground_truth_lesions(volume: Volume) -> list[GroundTruthLesion]:
    """Read a volume's lesions. Boxes need no file, but if it exists they are validated and get sizes in mm."""
    if all(annotation.box is not None for annotation in volume.annotations):
        if not volume.annotations or not volume.case.image.exists():
            return [GroundTruthLesion(item.box, item.attributes) for item in volume.annotations if item.box is not None]
        volume = Volume(volume.case, tuple(replace(annotation, mask=None) for annotation in volume.annotations))
    header = volume.read_header()
    return [lesion.add_size(header) for lesion, _ in read_lesions(volume, header)]


def _read_detections(path: Path, resolver: VolumeIdResolver) -> dict[str, list[Box3D]]:
    boxes: dict[str, list[Box3D]] = defaultdict(list)
    for row in read_table(path, ["volume", "probability"], DETECTION_ALIASES):
        volume_boxes = boxes[resolver.resolve(row.get_required("volume"))]
        box, probability = read_box(row), row.get_number("probability")
        if box is None and probability is None:
            continue
        if box is None or probability is None or not 0 <= probability <= 1:
            raise InputError(
                f"{row.location}: must have a box and a probability from 0 to 1, got "
                f"{'no box' if box is None else f'probability={probability}'}."
            )
        volume_boxes.append(replace(box, score=np.array(probability)))
    return boxes


def _read_processed_volumes(detections: Path) -> list[Row]:
    """Read the volumes.csv that `detect` wrote with this table, which also lists volumes without a detection."""
    path = detections.with_name("volumes.csv")
    if detections.name in ("detections.csv", "tdsc.csv") and path.exists():
        with suppress(MissingColumnError):
            return read_table(path, ["id", "file", "slices", "found"])
    return []


def _read_listed_volumes(volumes: str | Path | None) -> Sequence[str]:
    text = str(volumes or "")
    path = Path(text).expanduser()
    if path.suffix.lower() not in {*TABLE_SUFFIXES, ".txt"} and ("," in text or not path.is_file()):
        return [name.strip() for name in text.split(",") if name.strip()]
    try:
        return [row.get_required("volume") for row in read_table(path, ["volume"], ALIASES)]
    except MissingColumnError:
        return read_list(path)
