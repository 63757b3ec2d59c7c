"""Logging of a job's curves and final scores to a Lightning logger."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from pytorch_lightning.loggers import Logger

from bus_seg.datasets.samples import Sample
from bus_seg.storage.run_directory import RunDirectory

OVERLAP_SCORES = ("dice", "iou", "precision", "recall")
POOLED_SCORES = ("mean_iou", "weighted_iou")
DETECTION_SCORES = ("f1", "map50", "normal_fp_rate", "lesion_sensitivity")
CLASS_SCORES = ("dice", "iou", "precision", "recall")
RUN_VALUES = ("val_dice", "parameters", "flops", "training_seconds", "latency_ms")


class Tracker:
    """Sends a job's curves and final scores to a Lightning logger.

    Args:
        logger: Builds the logger from the keywords `save_dir`, and `prefix` or `version`. None logs nothing.
    """

    def __init__(self, logger: Callable[..., Logger] | None = None) -> None:
        self.logger_factory = logger

    @contextmanager
    def track(self, run_directory: RunDirectory) -> Iterator[None]:
        """Track the run in `run_directory`. The other methods must be called inside this block."""
        self.run_directory = run_directory
        yield

    def create_logger(self, prefix: str = "") -> Logger | Literal[False]:
        """Return the `logger` argument of one Trainer, whose metric names start with `prefix`."""
        return self.logger_factory(save_dir=self.run_directory.path, prefix=prefix) if self.logger_factory else False

    def log_metrics(self, values: Mapping[str, float | None]) -> None:
        """Log the final `values` that are not None, as a separate version, since the Trainer has closed its own."""
        if self.logger_factory:
            logger = self.logger_factory(save_dir=self.run_directory.path, version="scores")
            logger.log_metrics({name: value for name, value in values.items() if value is not None}, step=0)
            logger.finalize("success")

    def log_results(self, summary: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        """Log the costs of a 2D run, and its scores as `test/SCORE` and `external/DATASET/SCORE`.

        Args:
            summary: Content of the run's summary.json. That of a validation-only run has no scored dataset.
            samples: Scored samples by case key, for trackers that upload images.
        """
        scores_by_prefix = {"test": summary} if summary["datasets"] else {}
        for name, scores in summary["datasets"].items():
            if scores["split"] != "test":
                scores_by_prefix[f"{scores['split']}/{name}"] = scores
        values = {name: summary.get(name) for name in RUN_VALUES}
        for prefix, scores in scores_by_prefix.items():
            values |= {f"{prefix}/{name}": scores[name] for name in (*OVERLAP_SCORES, *DETECTION_SCORES)}
            values |= {f"{prefix}/{name}": scores["pooled"][name] for name in POOLED_SCORES}
            for unit, distances in scores["by_unit"].items():
                values |= {f"{prefix}/{name}_{unit}": distances[name] for name in ("hd95", "nsd")}
            if len(summary["classes"]) > 1:
                for class_name, class_scores in scores["per_class"].items():
                    values |= {f"{prefix}/{name}/{class_name}": class_scores[name] for name in CLASS_SCORES}
        self.log_metrics(values)
