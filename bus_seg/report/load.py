"""Construction of a `Study` from result directories."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bus_seg.core.errors import InputError
from bus_seg.report.labels import DatasetName, Labels
from bus_seg.report.protocols import OTHER_TOOL
from bus_seg.report.saved_results import SCORE_KIND, DatasetResult, find_results
from bus_seg.report.study import Block, Entry, Study
from bus_seg.storage.sweeps import JobStatus, read_jobs


def load_study(roots: Sequence[str | Path]) -> Study:
    """Read the results and the requested jobs in or under the directories `roots`."""
    results = find_results(roots)
    if not results:
        raise InputError(f"{roots[0]}: holds no finished run. Pass the output directory of train, evaluate or score.")
    labels, repeats = Labels(results), []
    tree: dict[tuple[str, DatasetName, bool, DatasetName], dict[str, dict[tuple[int, int], DatasetResult]]]
    tree = defaultdict(lambda: defaultdict(dict))
    # Runs come first, so a run takes precedence over an evaluation of it and no model counts twice.
    for dataset in (dataset for result in results for dataset in result.datasets):
        result = dataset.result
        data = (labels.get_training_dataset(result), dataset.is_external, labels.get_test_dataset(dataset))
        by_repeat = tree[labels.protocols[result], *data][labels.variants[result].name]
        first = by_repeat.setdefault((result.seed, result.fold), dataset)
        if first is not dataset and result.kind == SCORE_KIND:
            raise InputError(
                f"{first.result.directory.path} and {result.directory.path} both have model="
                f"{result.summary['model']!r} and seed={result.seed}. Score one again with another --model or --seed."
            )
        if any(first.facts[score] != dataset.facts[score] for score in ("n_lesion", "n_normal", "confusion")):
            repeats.append(dataset)
    blocks = []
    for (protocol, trained_on, is_external, tested_on), by_name in sorted(tree.items()):
        block = Block(trained_on, tested_on, protocol, is_external)
        for name in sorted(by_name, key=_get_natural_sort_key):
            datasets = [dataset for _, dataset in sorted(by_name[name].items())]
            block.entries.append(Entry(labels.variants[datasets[0].result], datasets))
        blocks.append(block)
    _move_scores_into_blocks(blocks)
    unfinished_jobs = [job for job in read_jobs(roots) if job.status is not JobStatus.FINISHED]
    return Study(results, labels, [block for block in blocks if block.entries], repeats, unfinished_jobs)


def _get_natural_sort_key(name: str) -> list[str | float]:
    """Numbers sort by value, so that image_size=64 precedes image_size=128."""
    parts = re.split(r"(?<==)([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _move_scores_into_blocks(blocks: Sequence[Block]) -> None:
    """Move each result of `score` into the one block whose runs were tested on exactly the same cases."""
    for source in (block for block in blocks if block.protocol == OTHER_TOOL):
        for entry in list(source.entries):
            test_sets = _list_test_sets(entry)
            targets = [
                block
                for block in blocks
                if block.protocol != OTHER_TOOL
                and block.tested_on == source.tested_on
                and block.entries[0].results[0].summary["trained_on"] == source.trained_on.name
                and all(other.name != entry.name for other in block.entries)
                and any(test_sets <= _list_test_sets(other) for other in block.entries)
            ]
            if len(targets) == 1:
                source.entries.remove(entry)
                targets[0].entries.append(entry)


def _list_test_sets(entry: Entry) -> set[tuple[object, frozenset[str]]]:
    return {(seed, frozenset(ids)) for seed, ids in entry.lesions.groupby("seed")["id"]}
