"""The tables of 3D detection."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from bus_seg.metrics.froc import FALSE_POSITIVE_RATES, OPERATING_RATE
from bus_seg.metrics.statistics import adjust_holm, estimate_mean
from bus_seg.report.aggregation import compute_fraction_interval
from bus_seg.report.detection import SMALL_LESION_MM, ScoredVolumes
from bus_seg.report.table import Interval, PValue, Row, Table

HEADING_COLUMNS = ("Model", "Tested on", "Rule")
STAGE_NOTE = (
    "Sensitivity at 1 false positive per volume. The last column gives the false positives per volume at which each "
    "variant reaches the sensitivity of all stages, and is blank if it never does."
)
THRESHOLD_NOTE = (
    "The threshold is the lowest that gives at most 1 false positive per volume: on validation data for a run, and on "
    "the scored volumes themselves for `bus-seg froc`. A volume is positive if any box reaches it."
)
CATEGORY_NOTE = "Sensitivity for one category of lesion, at each number of false positives per volume."
TEST_NOTE = (
    "Fisher's exact test compares the fractions detected, and the Mann-Whitney test the probabilities (0 for a lesion "
    "without a hit), each with Holm's correction within a block. Both treat lesions as independent, which those of one "
    "patient are not, so their p-values tend to be too small."
)


def build_detection_tables(subsets: Sequence[ScoredVolumes]) -> list[Table]:
    """Return all tables of 3D detection, starting with the FROC table."""

    def build_table(name: str, title: str, note: str, list_rows: Callable[[ScoredVolumes], Iterator[Row]]) -> Table:
        rows = [subset.columns | row for subset in subsets for row in list_rows(subset)]
        return Table(name, title, note, rows, HEADING_COLUMNS, {"False positives at equal sensitivity": 2})

    rules = " ".join(dict.fromkeys("{rule}: {rule_text}".format_map(subset.result.summary) for subset in subsets))
    size_note = "At the threshold. Size is the longest side."
    tests = [subset.columns | row for subset in subsets for row in _test_categories(subset, subsets)]
    return [
        build_table("froc", "Sensitivity by false positives", f"Intervals resample groups. {rules}", _list_rates),
        build_table("froc_categories", "FROC by category of lesion", CATEGORY_NOTE, _list_category_rates),
        build_table("stages", "Ablation of each stage", STAGE_NOTE, _list_stage_ablations),
        build_table("volumes", "At the threshold", THRESHOLD_NOTE, _list_volume_measures),
        build_table("sensitivity", "Sensitivity by category of lesion", size_note, _list_category_sensitivities),
        Table(
            "tests", "Differences between categories of lesion", TEST_NOTE, tests, HEADING_COLUMNS, is_collapsed=True
        ),
    ]


def _list_rates(subset: ScoredVolumes) -> Iterator[Row]:
    froc, groups = subset.froc, subset.volumes["group"]
    sensitivities = froc.compute_sensitivity()
    limits = froc.compute_confidence_band(groups.tolist(), FALSE_POSITIVE_RATES).T.tolist()
    counts = {"Lesions": len(froc.hit_scores), "Volumes": froc.n_volumes, "Groups": groups.nunique()}
    names = [*(f"{rate:g}" for rate in FALSE_POSITIVE_RATES), "mean"]
    for name, value, interval in zip(names, [*sensitivities, sensitivities.mean()], limits, strict=True):
        yield {"False positives": name, "Sensitivity": float(value), "95% interval": Interval(*interval), **counts}


def _list_category_rates(subset: ScoredVolumes) -> Iterator[Row]:
    for attribute in ("BI-RADS", "pathology"):
        for category, froc in subset.split_froc(attribute).items():
            sensitivities = zip(FALSE_POSITIVE_RATES, froc.compute_sensitivity().tolist(), strict=True)
            row = {"By": attribute, "Kind": category, "Lesions": len(froc.hit_scores)}
            yield row | {f"{rate:g}": sensitivity for rate, sensitivity in sensitivities}


def _list_stage_ablations(subset: ScoredVolumes) -> Iterator[Row]:
    variants, is_small = subset.result.summary["variants"], (subset.lesions["size_mm"] < SMALL_LESION_MM).to_numpy()
    (full_sensitivity,) = subset.froc.compute_sensitivity([OPERATING_RATE])
    for variant in variants if len(variants) > 1 else []:
        froc = subset.build_froc(variant)
        (small_sensitivity,) = froc.select_lesions(is_small).compute_sensitivity([OPERATING_RATE])
        yield {
            "Stages": variant,
            "Sensitivity": float(froc.compute_sensitivity([OPERATING_RATE])[0]),
            f"Under {SMALL_LESION_MM} mm": float(small_sensitivity),
            "Mean sensitivity": float(froc.compute_sensitivity().mean()),
            "False positives at equal sensitivity": froc.find_false_positive_rate(full_sensitivity),
        }


def _list_volume_measures(subset: ScoredVolumes) -> Iterator[Row]:
    volumes, false_positives, hits = subset.volumes, subset.false_positive_count, subset.is_detected.sum()
    is_positive, has_lesion = volumes["id"].isin(subset.detections["id"]), volumes["true_lesions"] > 0
    tp, fp, fn, tn = (
        int((predicted & actual).sum())
        for predicted in (is_positive, ~is_positive)
        for actual in (has_lesion, ~has_lesion)
    )
    sensitivity, specificity = _divide(tp, tp + fn), _divide(tn, tn + fp)
    measures = {
        "Threshold": subset.threshold,
        "Lesion sensitivity": _divide(hits, len(subset.is_detected)),
        "False positives per volume": false_positives / len(volumes),
        "False positives per slice": _divide(false_positives, volumes["slices"].sum(skipna=False)),
        "False positives per lesion found": _divide(false_positives, hits),
        "Volume accuracy": (tp + tn) / len(volumes),
        "Volume sensitivity": sensitivity,
        "Volume specificity": specificity,
        "Volume PPV": _divide(tp, tp + fp),
        "Volume NPV": _divide(tn, tn + fn),
        "Volume Youden index": sensitivity + specificity - 1,
        "Volume F1": _divide(2 * tp, 2 * tp + fp + fn),
    }
    yield from ({"Measure": name, "Value": value} for name, value in measures.items())


def _list_category_sensitivities(subset: ScoredVolumes) -> Iterator[Row]:
    lesions = _attach_outcomes(subset)
    for attribute, categories in subset.categories.items():
        for category, members in lesions.groupby(categories):
            fraction = estimate_mean(members["is_detected"], members["group"].tolist(), np.zeros(len(members)))
            yield {
                "By": attribute.removesuffix(" bin"),
                "Kind": str(category).strip(),
                "Sensitivity": fraction.mean,
                "95% interval": compute_fraction_interval(fraction),
                "Lesions": len(members),
                "Groups": fraction.n_groups,
            }


def _test_categories(subset: ScoredVolumes, all_subsets: Sequence[ScoredVolumes]) -> Iterator[Row]:
    """Compare categories within `subset`. A result's first subset also compares the sites of all its subsets."""
    lesions = _attach_outcomes(subset)
    groupings = {name: lesions.groupby(subset.categories[name]) for name in ("BI-RADS", "pathology", "size")}
    siblings = [other for other in all_subsets if other.result is subset.result]
    if subset is siblings[0]:
        tables = (
            _attach_outcomes(other).assign(site=other.categories["site"].fillna(other.subset)) for other in siblings
        )
        groupings["site"] = pd.concat(tables, ignore_index=True).groupby("site")
    pairs = [(attribute, *pair) for attribute, groups in groupings.items() for pair in combinations(groups, 2)]
    p_values = np.array([_compute_p_values(a, b) for _, (_, a), (_, b) in pairs]).reshape(-1, 2)
    for (attribute, (a, _), (b, _)), fisher, rank in zip(pairs, *map(adjust_holm, p_values.T.tolist()), strict=True):
        row = {"By": attribute, "A": str(a), "B": str(b)}
        yield row | {"p (fractions)": PValue(fisher), "p (probabilities)": PValue(rank)}


def _attach_outcomes(subset: ScoredVolumes) -> pd.DataFrame:
    return subset.lesions.assign(is_detected=subset.is_detected, probability=np.nan_to_num(subset.froc.hit_scores))


def _compute_p_values(first: pd.DataFrame, second: pd.DataFrame) -> tuple[float, float]:
    from scipy import stats  # slow to import, and 2D reports do not need it

    counts = [[lesions["is_detected"].sum(), (~lesions["is_detected"]).sum()] for lesions in (first, second)]
    return stats.fisher_exact(counts).pvalue, stats.mannwhitneyu(first["probability"], second["probability"]).pvalue


def _divide(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
