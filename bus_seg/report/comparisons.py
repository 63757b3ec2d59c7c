"""Paired tests between entries that share test cases, whatever they were trained on."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import combinations, product

from bus_seg.core.errors import InputError
from bus_seg.metrics.statistics import Estimate, adjust_holm
from bus_seg.report.aggregation import SIGNIFICANCE_LEVEL, clip_interval, group_by
from bus_seg.report.pairing import PairedEstimator
from bus_seg.report.study import BLOCK_COLUMNS, Block, Entry, Study
from bus_seg.report.table import PValue, Row, Table

VARIOUS = "various"
MAX_ALL_PAIRS_ENTRIES = 30
MAX_EXPANDED_ROWS = 40
MAX_LISTED_NAMES = 8

type Pair = tuple[tuple[str, Entry], tuple[str, Entry]]


def find_reference(study: Study, reference: str) -> str:
    """Return the name of the one entry that `reference` identifies.

    Args:
        study: The entries.
        reference: An entry's name, or any of its model and its `key=value` settings that no other entry has.
    """
    variants = {entry.name: entry.variant for _, entry in study.iterate_entries()}
    if reference in variants:
        return reference
    words = _split_words(reference)
    names = [name for name in variants if words and words <= _split_words(name)]
    names = [name for name in names if words == _split_words(name)] or names
    if len(names) != 1:
        choices = names or list(variants)
        listed = "; ".join(choices[:MAX_LISTED_NAMES]) + ("; ..." if len(choices) > MAX_LISTED_NAMES else "")
        raise InputError(f"--reference must match one entry, but {reference!r} matches {len(names)}. Choose: {listed}")
    return names[0]


def build_comparison_table(study: Study, reference: str | None = None) -> Table:
    """Test the Dice differences between all entries, or between each entry and the one named `reference`."""
    estimator, rows = PairedEstimator(), []
    for block in study.blocks:
        pairs = [((a.name, a), (b.name, b)) for a, b in _pair_within(block, reference)]
        rows += _test_pairs(estimator, block.columns, pairs)
    for tested_on, blocks in group_by(study.blocks, lambda block: block.tested_on).items():
        pairs = [
            ((_qualify_name(a, first, second), a), (_qualify_name(b, second, first), b))
            for first, second, a, b in _pair_across(blocks, reference)
        ]
        columns = {"Trained on": VARIOUS, "Tested on": str(tested_on), "Protocol": VARIOUS}
        rows += [row for row in _test_pairs(estimator, columns, pairs) if row["Images"]]
    note = (
        "Paired on the cases that both models were tested on, seed by seed where they share seeds. Holm's correction "
        "covers the pairs of each block. Models that cannot be told apart are not thereby shown to be equal."
    )
    if reference:
        note = f"Each entry is tested against the reference, {reference}. {note}"
    elif any(len(block.entries) > MAX_ALL_PAIRS_ENTRIES for block in study.blocks):
        note += (
            f" In a block of over {MAX_ALL_PAIRS_ENTRIES} entries, each is tested only against the one with the "
            "highest validation Dice, and against its namesakes in other blocks. --reference chooses another."
        )
    is_collapsed = len(rows) > MAX_EXPANDED_ROWS
    return Table("comparisons", "Paired comparisons", note, rows, BLOCK_COLUMNS, is_collapsed=is_collapsed)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\s(),]+", name))


def _find_entry(block: Block, name: str) -> Entry | None:
    return next((entry for entry in block.entries if entry.name == name), None)


def _pair_within(block: Block, reference: str | None) -> list[tuple[Entry, Entry]]:
    if reference:
        baseline = _find_entry(block, reference)
    elif len(block.entries) > MAX_ALL_PAIRS_ENTRIES:
        baseline = max(block.entries, key=lambda entry: -1 if math.isnan(entry.val_dice) else entry.val_dice)
    else:
        return list(combinations(block.ranked_entries, 2))
    return [(entry, baseline) for entry in block.ranked_entries if baseline and entry is not baseline]


def _pair_across(blocks: Sequence[Block], reference: str | None) -> Iterator[tuple[Block, Block, Entry, Entry]]:
    """With a `reference`, only the entries of blocks that lack it are paired across blocks."""
    if reference:
        for first, second in product(blocks, blocks):
            if not _find_entry(first, reference) and (baseline := _find_entry(second, reference)):
                yield from ((first, second, entry, baseline) for entry in first.ranked_entries)
        return
    for first, second in combinations(sorted(blocks, key=lambda block: block.is_external), 2):
        is_large = max(len(first.entries), len(second.entries)) > MAX_ALL_PAIRS_ENTRIES
        for a, b in product(first.ranked_entries, second.ranked_entries):
            if not is_large or a.name == b.name:
                yield first, second, a, b


def _qualify_name(entry: Entry, block: Block, other: Block) -> str:
    protocol = f" ({block.protocol})" if block.trained_on == other.trained_on else ""
    return f"{entry.name}, from {block.trained_on}{protocol}"


def _test_pairs(estimator: PairedEstimator, columns: dict[str, str], pairs: Sequence[Pair]) -> list[Row]:
    outcomes = [estimator.estimate_difference(a, b) for (_, a), (_, b) in pairs]
    p_values = adjust_holm([difference.p for difference, _ in outcomes])
    return [
        {
            **columns,
            "Model A": a,
            "Model B": b,
            "Dice A - B": difference.mean,
            "95% interval": clip_interval(difference, -1, 1),
            "p (Holm)": PValue(p),
            "Images": image_count,
            "Groups": difference.n_groups,
            "Seeds": difference.n_seeds,
            "Verdict": _describe_outcome(a, b, difference, p),
        }
        for ((a, _), (b, _)), (difference, image_count), p in zip(pairs, outcomes, p_values, strict=True)
    ]


def _describe_outcome(a: str, b: str, difference: Estimate, p: float) -> str:
    if math.isnan(p):
        return "too few shared cases"
    if p >= SIGNIFICANCE_LEVEL:
        return "cannot be told apart"
    return f"{a if difference.mean > 0 else b} is better" + (" in this one seed" if difference.n_seeds == 1 else "")
