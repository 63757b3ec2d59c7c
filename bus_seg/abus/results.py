"""Collects scored volumes and encodes the result files, for a run and for `froc` alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bus_seg.abus.lesions import GroundTruthLesion
from bus_seg.core.boxes import Box3D
from bus_seg.evaluation.result_files import encode_result_files
from bus_seg.io.box_tables import to_box_cells
from bus_seg.metrics.froc import ALL_STAGES, FALSE_POSITIVE_RATES, HIT_RULES, Froc, match_boxes, validate_hit_rule
from bus_seg.storage.run_directory import DETECTION_KIND

RESULT_FILES = ("cases.csv", "lesions.csv", "matches.csv", "curve.csv", "summary.json")
AXES_NOTE = "Boxes are in voxels. i, j and k are a file's own axes; x, y and z of TDSC-ABUS tables are k, j and i."


class DetectionResults:
    """The rows of cases.csv, lesions.csv and matches.csv.

    Args:
        rule: The hit rule, a key of `HIT_RULES`.
    """

    def __init__(self, rule: str) -> None:
        validate_hit_rule(rule)
        self.rule = rule
        self.cases: list[dict[str, Any]] = []
        self.lesions: list[dict[str, Any]] = []
        self.matches: list[dict[str, Any]] = []

    def add(self, case: Mapping[str, Any], lesions: Sequence[GroundTruthLesion], variants: Mapping[str, Box3D]) -> None:
        """Match one volume's detections to its lesions.

        Args:
            case: Its row of cases.csv, with at least id, split and group.
            lesions: Its ground truth.
            variants: The detections of each variant of the pipeline, in the file's voxels.
        """
        self.cases.append({**case, "true_lesions": len(lesions)})
        self.lesions += [
            {"id": case["id"], "lesion": number, **lesion.attributes, **to_box_cells(lesion.box)}
            for number, lesion in enumerate(lesions)
        ]
        ground_truth = Box3D.concatenate(lesion.box for lesion in lesions)
        for variant, detections in variants.items():
            self.matches += [
                {
                    "variant": variant,
                    "id": case["id"],
                    "probability": float(box.score),
                    "lesion": lesion_index,
                    **to_box_cells(box),
                }
                for box, lesion_index in zip(
                    detections, match_boxes(detections, ground_truth, self.rule).tolist(), strict=True
                )
            ]

    def compute_froc(self, split: str) -> Froc:
        """Return the FROC of the whole pipeline on the volumes of one subset."""
        ids = [case["id"] for case in self.cases if case["split"] == split]
        return Froc.from_rows(self.rule, ids, self.lesions, [m for m in self.matches if m["variant"] == ALL_STAGES])

    def summarize_subset(self, split: str) -> dict[str, Any]:
        """Return one subset's sensitivities and counts, as summary.json gives them."""
        curve = self.compute_froc(split)
        sensitivities = curve.compute_sensitivity()
        return {
            "mean_sensitivity": float(sensitivities.mean()),
            "sensitivity": dict(
                zip((f"{rate:g}" for rate in FALSE_POSITIVE_RATES), sensitivities.tolist(), strict=True)
            ),
            "n_volumes": curve.n_volumes,
            "n_lesions": len(curve.hit_scores),
        }

    def serialize(self, metadata: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return the summary, with `metadata` and the first subset's scores at its top level, and the files."""
        curves = {split: self.compute_froc(split) for split in dict.fromkeys(case["split"] for case in self.cases)}
        points = [
            {"split": split, "threshold": threshold, "false_positives_per_volume": rate, "sensitivity": sensitivity}
            for split, curve in curves.items()
            for threshold, rate, sensitivity in np.column_stack(curve.compute_curve()).tolist()
            if math.isfinite(threshold)
        ]
        splits = {split: self.summarize_subset(split) for split in curves}
        rule = {"rule": self.rule, "rule_text": HIT_RULES[self.rule], "axes": AXES_NOTE}
        summary = {"kind": DETECTION_KIND, **next(iter(splits.values()), {}), **rule}
        summary |= {**metadata, "splits": splits}
        tables = {
            "cases.csv": (self.cases, ["id"]),
            "lesions.csv": (self.lesions, ["id", "lesion"]),
            "matches.csv": (self.matches, ["variant", "id", "probability", "lesion"]),
            "curve.csv": (points, ["split", "threshold", "false_positives_per_volume", "sensitivity"]),
        }
        return summary, encode_result_files(tables, summary)
