"""How well a model's malignancy score separates benign from malignant lesions."""

from dataclasses import dataclass

import numpy as np

from bus_seg.core.case import BENIGN, MALIGNANT
from bus_seg.metrics.roc import Roc
from bus_seg.metrics.statistics import compute_percentile_interval, draw_group_weights
from bus_seg.report.plotting import BlockPlot, EncodedFigure
from bus_seg.report.study import BLOCK_COLUMNS, Entry, Study
from bus_seg.report.table import Interval, Row, Table

MEASURES = ("AUROC", "Sensitivity", "Specificity", "Brier score")
CALIBRATION_BINS = 5
DISCLAIMER = "For research only: this is not a diagnostic device. An empty prediction counts as benign."
THRESHOLD_SOURCES = {
    "validation": "validation",
    "too few cases": "default (too few validation cases)",
    "no separation": "default (no separation on validation)",
    "parent": "base model",
}


@dataclass(frozen=True)
class Diagnoses:
    """The benign and malignant lesion images of an entry. Each array has one element for each image and seed."""

    scores: np.ndarray
    thresholds: np.ndarray
    is_malignant: np.ndarray
    seeds: np.ndarray
    ids: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_entry(cls, entry: Entry) -> Diagnoses | None:
        """Return None unless the entry has malignancy scores, and lesions of both pathologies."""
        lesions = entry.lesions
        if "malignancy" not in lesions:
            return None
        is_benign, is_malignant = (lesions["label"].to_numpy() == label for label in (BENIGN, MALIGNANT))
        columns = ("malignancy", "result_index", "seed_index", "id_index", "group_index")
        scores, results, seeds, ids, groups = (lesions[name].to_numpy()[is_benign | is_malignant] for name in columns)
        if np.isnan(scores).any() or not is_benign.any() or not is_malignant.any():
            return None
        thresholds = np.array([result.summary["malignant_from"] for result in entry.results])[results]
        groups = np.unique(groups, return_inverse=True)[1]
        return cls(scores, thresholds, is_malignant[is_benign | is_malignant], seeds, ids, groups)

    @property
    def is_positive(self) -> np.ndarray:
        """Whether each score reaches its run's threshold."""
        return self.scores >= self.thresholds

    def compute_measures(self, group_weights: np.ndarray) -> np.ndarray:
        """Return the `MEASURES` (R x 4) for R weightings of the groups (R x groups), as means over seeds.

        A seed that lacks either pathology under a weighting is omitted from that weighting's means.
        """
        weights = group_weights.astype(np.float32) if len(group_weights) > 1 else group_weights
        with np.errstate(invalid="ignore"):
            values = np.array([self._measure_seed(seed, weights) for seed in np.unique(self.seeds)])
            is_defined = ~np.isnan(values).any(axis=1, keepdims=True)
            return (np.where(is_defined, values, 0).sum(axis=0) / is_defined.sum(axis=0)).T

    def _measure_seed(self, seed: int, group_weights: np.ndarray) -> list[np.ndarray]:
        rows = np.flatnonzero(self.seeds == seed)
        rows = rows[np.argsort(self.scores[rows])]
        scores, groups, malignant, positive = (
            values[rows] for values in (self.scores, self.groups, self.is_malignant, self.is_positive)
        )
        terms = (malignant, ~malignant, malignant & positive, ~malignant & ~positive, (scores - malignant) ** 2)
        sums = np.array([np.bincount(groups, term, group_weights.shape[1]) for term in terms], group_weights.dtype)
        positives, negatives, true_positives, true_negatives, squared_error = sums @ group_weights.T
        # The Mann-Whitney statistic: for each malignant image, the benign weight below it plus half of that tied.
        cumulative = np.zeros((len(group_weights), np.count_nonzero(~malignant) + 1), group_weights.dtype)
        np.cumsum(group_weights.take(groups[~malignant], axis=1), axis=1, out=cumulative[:, 1:])
        below, not_above = (
            cumulative.take(np.searchsorted(scores[~malignant], scores[malignant], side), axis=1)
            for side in ("left", "right")
        )
        wins = np.vecdot(group_weights.take(groups[malignant], axis=1), below + not_above) / 2
        brier = squared_error / (positives + negatives)
        return [wins / (positives * negatives), true_positives / positives, true_negatives / negatives, brier]


def build_diagnosis_table(study: Study) -> Table:
    """Tabulate the `MEASURES` with their bootstrap intervals."""
    rows = []
    for block, entry in study.iterate_entries():
        if not (diagnoses := Diagnoses.from_entry(entry)):
            continue
        group_count = int(diagnoses.groups.max()) + 1
        replicates = np.concatenate([diagnoses.compute_measures(batch) for batch in draw_group_weights(group_count)])
        limits = compute_percentile_interval(replicates, group_count).clip(0, 1).T.tolist()
        (values,) = diagnoses.compute_measures(np.ones((1, group_count))).tolist()
        row: Row = {**block.columns, "Model": entry.name, "Threshold": float(diagnoses.thresholds.mean())}
        rules = (result.summary.get("malignancy_threshold_rule") for result in entry.results)
        if sources := dict.fromkeys(THRESHOLD_SOURCES.get(rule, rule) for rule in rules if rule):
            row["Threshold from"] = ", ".join(sources)
        for name, value, interval in zip(MEASURES, values, limits, strict=True):
            row |= {name: value, f"{name} 95%": Interval(*interval)}
        for name, selected in (("Benign", ~diagnoses.is_malignant), ("Malignant", diagnoses.is_malignant)):
            row[name] = len(np.unique(diagnoses.ids[selected]))
        rows.append(row | {"Groups": group_count})
    note = f"{DISCLAIMER} Values are means over seeds, and intervals resample groups."
    return Table("diagnosis", "Benign against malignant", note, rows, BLOCK_COLUMNS)


def plot_diagnosis_curves(study: Study) -> list[EncodedFigure]:
    """Plot the ROC curve and the calibration curve of the malignancy score, with seeds pooled."""
    diagnosed = {entry: d for _, entry in study.iterate_entries() if (d := Diagnoses.from_entry(entry))}
    roc, calibration = (BlockPlot(study, 3, diagnosed.__contains__) for _ in range(2))
    for roc_panel, calibration_panel in zip(roc.panels, calibration.panels, strict=True):
        for entry in roc_panel.entries:
            diagnoses, style = diagnosed[entry], roc.styles[entry.name]
            scores, is_malignant, is_positive = diagnoses.scores, diagnoses.is_malignant, diagnoses.is_positive
            curve = Roc.from_scores(scores, is_malignant)
            roc_panel.axes.plot(curve.false_positive_rate, curve.sensitivity, color=style["color"], linewidth=1)
            operating_point = is_positive[~is_malignant].mean(), is_positive[is_malignant].mean()
            roc_panel.axes.plot(*operating_point, label=entry.name, clip_on=False, **style)
            bins = np.array_split(np.argsort(scores, kind="stable"), min(CALIBRATION_BINS, len(scores)))
            means = ([values[rows].mean() for rows in bins] for values in (scores, is_malignant))
            calibration_panel.axes.plot(*means, label=entry.name, clip_on=False, **style)
        roc_panel.axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
        calibration_panel.axes.set(xlabel="Mean malignancy score", ylabel="Fraction that is malignant")
        for axes in (roc_panel.axes, calibration_panel.axes):
            axes.plot((0, 1), (0, 1), ":", color="grey", linewidth=0.8)
            axes.set(xlim=(0, 1), ylim=(0, 1))
    roc_note = f"{DISCLAIMER} Seeds are pooled, and the marker is the threshold."
    calibration_note = f"{DISCLAIMER} Images are divided by score into {CALIBRATION_BINS} bins of equal size."
    return [
        *roc.encode("roc", "ROC of malignancy", roc_note),
        *calibration.encode("calibration", "Calibration of malignancy", calibration_note),
    ]
