"""Validation and timing of an ONNX file against the run that it was exported from."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import Prediction
from bus_seg.datasets.samples import Sample
from bus_seg.evaluation.predictions import map_predictions
from bus_seg.inference.card import ModelCard
from bus_seg.inference.onnx_runtime import (
    MAX_DIFFERENCE,
    EngineError,
    OnnxRuntime,
    list_installed_engines,
    measure_difference,
)
from bus_seg.inference.predictor import Predictor, Runtime
from bus_seg.io.scans import read_single_frame
from bus_seg.metrics.overlap import average_defined, compute_class_dice, compute_confusion_matrix
from bus_seg.simulate.phantom import write_phantoms
from bus_seg.transforms.preprocess import Preprocess

MAX_DICE_LOSS = 0.005
MIN_AGREEMENT = 0.98  # Mean Dice between the masks of a lower precision and of the run, without validation data.
MIN_SPEEDUP = 1.1  # Keeps timing noise from selecting a lower precision.
PROBE_COUNT, COMPARED_PROBE_COUNT, TIMING_REPEATS = 16, 4, 12

log = logging.getLogger(__name__)


def generate_probes(preprocess: Preprocess, directory: Path) -> list[tuple[np.ndarray, Geometry]]:
    """Write simulated images to `directory` and return them preprocessed, so that a check needs no real data."""
    write_phantoms(directory, PROBE_COUNT)
    return [preprocess(read_single_frame(path)[0]) for path in sorted(directory.glob("images/*"))]


def measure_latency_ms(runtime: Runtime, image: np.ndarray) -> float:
    """Return the shortest time that `runtime` takes for an H x W network input. Other load only adds time."""
    durations = []
    for _ in range(TIMING_REPEATS):
        start = time.perf_counter()
        runtime(image[None, None], lambda best_score: best_score)
        durations.append(time.perf_counter() - start)
    return round(1000 * min(durations), 2)


@dataclass(frozen=True)
class ExportValidator:
    """Compares ONNX files with a run, and returns the fields of `ModelCard.export`.

    Args:
        card: Card of the run.
        reference: Runtime of the run.
        probes: Result of `generate_probes`.
        validation: The run's validation samples, or none if its data was not found.
    """

    card: ModelCard
    reference: Runtime
    probes: Sequence[tuple[np.ndarray, Geometry]]
    validation: Sequence[Sample]

    def validate_float32(self, path: Path) -> dict[str, Any]:
        """Return the latency of each engine that reproduces the run, and raise `InputError` if none does."""
        latencies, differences, problems = {}, [], []
        for engine in list_installed_engines():
            try:
                runtime = OnnxRuntime(path, engine)
                difference = self._measure_difference(runtime)
            except EngineError as error:
                problems.append(error.reason)
                continue
            if difference <= MAX_DIFFERENCE:
                latencies[engine] = measure_latency_ms(runtime, self.probes[0][0])
                differences.append(difference)
            else:
                problems.append(f"{engine} differs from the run by {difference:.3g}, over {MAX_DIFFERENCE}")
        if not latencies:
            raise InputError(f"The export fails its check: {problems[0]}. Predict from the run itself.")
        latencies = _sort_by_latency(latencies)
        record = {"precision": "float32", "runtimes": latencies, "difference": max(differences)}
        if not self.validation:
            return record
        run_dice, dice = map(self._compute_validation_dice, (self.reference, OnnxRuntime(path, next(iter(latencies)))))
        if run_dice - dice >= MAX_DICE_LOSS:
            raise InputError(
                f"The export fails its check: its validation Dice is {dice:.4f}, and the run's is {run_dice:.4f}. "
                "Predict from the run itself."
            )
        return record | {"run_val_dice": run_dice, "val_dice": dice}

    def try_precision(self, precision: str, path: Path, record: dict[str, Any]) -> dict[str, Any] | None:
        """Return the fields that change if a lower precision is faster and accurate enough, and otherwise None.

        Args:
            precision: `bfloat16` or `int8`.
            path: ONNX file to run in that precision.
            record: Fields of the fastest valid file so far.
        """
        # ONNX Runtime has no bfloat16 on a CPU. It stays listed, in float32, for machines without OpenVINO.
        engines = [engine for engine in record["runtimes"] if precision == "int8" or engine == "openvino"]
        metric = "val_dice" if self.validation else "agreement"
        min_score = record["run_val_dice"] - MAX_DICE_LOSS if self.validation else MIN_AGREEMENT
        latencies, scores = {}, {}
        for engine in engines:
            runtime = OnnxRuntime(path, engine, precision)
            latency = measure_latency_ms(runtime, self.probes[0][0])
            if latency * MIN_SPEEDUP > min(record["runtimes"].values()):
                log.info("%s in %s: %.1f ms per image, a speedup under %g.", precision, engine, latency, MIN_SPEEDUP)
                continue
            score = self._compute_validation_dice(runtime) if self.validation else self._compute_agreement(runtime)
            message = "%s in %s: %.1f ms per image; %s %.4f (minimum %.4f)."
            log.info(message, precision, engine, latency, metric, score, min_score)
            if score > min_score:
                latencies[engine], scores[engine] = latency, score
        if not latencies:
            return None
        float32_latencies = {engine: value for engine, value in record["runtimes"].items() if engine not in engines}
        latencies = _sort_by_latency(latencies | float32_latencies)
        return {
            "precision": precision,
            "runtimes": latencies,
            "difference": None,
            metric: scores[next(iter(latencies))],
        }

    def _measure_difference(self, runtime: Runtime) -> float:
        """Return the largest difference from the run's outputs, with both the dense and the sparse head."""
        differences: list[float] = []
        for image in (image[None, None] for image, _ in self.probes[:COMPARED_PROBE_COUNT]):
            expected_outputs = self.reference(image)
            for outputs in (runtime(image), runtime(image, lambda best_score: 0)):
                differences += map(measure_difference, outputs, expected_outputs, strict=True)
        return float(np.max(differences))

    def _compute_validation_dice(self, runtime: Runtime) -> float:
        def score(sample: Sample, prediction: Prediction) -> float:
            return self._compute_dice(prediction, sample.mask(self.card.classes))

        samples = [sample for sample in self.validation if sample.has_lesion]
        return average_defined(map_predictions(Predictor(self.card, runtime), samples, score))

    def _compute_agreement(self, runtime: Runtime) -> float:
        """Return the mean Dice against the run's masks. It is NaN, which fails, if the run detects nothing."""
        exported, original = Predictor(self.card, runtime), Predictor(self.card, self.reference)
        return average_defined(
            self._compute_dice(exported.predict_preprocessed(*probe), original.predict_preprocessed(*probe).mask)
            for probe in self.probes
        )

    def _compute_dice(self, prediction: Prediction, labels: np.ndarray) -> float:
        return compute_class_dice(compute_confusion_matrix(prediction.mask, labels, len(self.card.classes)))


def _sort_by_latency(latencies: dict[str, float]) -> dict[str, float]:
    return dict(sorted(latencies.items(), key=lambda item: item[1]))
