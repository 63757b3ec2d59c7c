"""The text of methods.txt. Every statement comes from what the results recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bus_seg.report.aggregation import group_by
from bus_seg.report.cohort import collect_dataset_facts
from bus_seg.report.detection import ScoredVolumes, list_scored_volumes
from bus_seg.report.recipe_text import describe_recipes, join_words
from bus_seg.report.saved_results import RUN_KIND, SCORE_KIND, UNKNOWN_DATASET, SavedResult
from bus_seg.report.scores import describe_folds, format_range
from bus_seg.report.study import Block, Entry, Study, Training
from bus_seg.storage.run_directory import BASE_MODEL_KIND


def build_methods_text(study: Study, has_comparisons: bool = False, reference: str | None = None) -> list[str]:
    """Return the paragraphs of methods.txt.

    Args:
        study: The results.
        has_comparisons: Whether the report has paired tests.
        reference: The entry that all others were tested against, if any.
    """
    paragraphs = [paragraph for training in study.trainings for paragraph in _describe_training(training)]
    datasets = collect_dataset_facts(study).items()
    paragraphs.append(" ".join(_describe_dataset(str(name), facts) for name, facts in datasets))
    paragraphs.append(_describe_validation_runs(study))
    paragraphs.append(_describe_scoring(study, has_comparisons, reference) if study.blocks else "")
    by_result = group_by(list_scored_volumes(study), lambda subset: subset.result)
    paragraphs += [_describe_detection(subsets[0]) for subsets in by_result.values()]
    paragraphs.append(_describe_environment([result.summary for result in study.results]))
    return [paragraph for paragraph in paragraphs if paragraph]


def _describe_training(training: Training) -> list[str]:
    def get_origin(name: str) -> str:
        result = training.results[name][0]
        return result.kind if result.kind in (SCORE_KIND, BASE_MODEL_KIND) else RUN_KIND if result.settings else "saved"

    origins, sentences = group_by(training.results, get_origin), []
    variants = {name: training.results[name] for name in origins.get(RUN_KIND, ())}
    if variants:
        results = [result for results in variants.values() for result in results]
        data = f"{training.trained_on} (fingerprint {results[0].summary['fingerprint']})"
        sentences += [f"{_format_subject(list(variants))} trained on {data}, split {training.protocol}."]
        sentences += _describe_split_sizes([result for result in results if result.kind == RUN_KIND])
    source = "" if training.trained_on.name == UNKNOWN_DATASET else f", reportedly on {training.trained_on.name}"
    endings = {
        BASE_MODEL_KIND: "scored without fine-tuning.",
        SCORE_KIND: f"trained and run by another tool{source}; only the predicted masks were scored.",
        "saved": f"trained outside `bus-seg train`{source}, with settings that were not recorded.",
    }
    sentences += [f"{_format_subject(origins[kind])} {ending}" for kind, ending in endings.items() if kind in origins]
    sentences += [sentence for block in training.blocks for sentence in _describe_testing(block)]
    return [" ".join(sentences), describe_recipes(variants) if variants else ""]


def _format_subject(names: Sequence[str]) -> str:
    return f"{names[0]} was" if len(names) == 1 else f"{join_words(names)} were"


def _describe_split_sizes(runs: Sequence[SavedResult]) -> list[str]:
    if not runs:
        return []
    train, val, test, unused = (
        format_range(run.summary["split_sizes"].get(subset, 0) for run in runs)
        for subset in ("train", "val", "test", "unused")
    )
    is_cross_validated = bool(runs[0].settings["split"].get("folds"))
    if is_cross_validated:
        sentences = [f"Each fold had {train} training and {val} validation images."]
    else:
        sentences = [f"The split gave {train} training, {val} validation and {_pluralize(test, 'test image')}."]
    scope = " in each fold" if is_cross_validated else ""
    sentences += [] if unused == "0" else [f"{unused} images were not used{scope}."]
    leaks = format_range(run.summary["n_leaked"] for run in runs)
    subject = "No test image" if leaks == "0" else f"{leaks} test images{scope}"
    return [*sentences, f"{subject} shared a group with training or validation."]


def _describe_testing(block: Block) -> list[str]:
    def get_role(entry: Entry) -> str:
        if entry.datasets[0].is_test_subset:
            return "test"
        return "scored" if entry.results[0].kind == SCORE_KIND else "external" if block.is_external else "held out"

    sentences, roles = [], group_by(block.entries, get_role)
    for role, entries in roles.items():
        if role == "scored" and len(roles) > 1:
            continue  # these joined the block because they have its cases
        images = f"{_count_images(entries)} of {block.tested_on}"
        excluded = format_range(d.facts.get("n_left_out", 0) for entry in entries for d in entry.datasets)
        if role == "test" and (folds := describe_folds(entries)):
            text = f"The test folds ({folds}) were pooled, and together held {images}"
        elif role == "test":
            text = f"The test subset held {images}"
        elif role == "held out":
            text = f"Held-out scores are from {images}, which overlaps the dataset that was split for training"
        else:
            text = f"{'External scores' if role == 'external' else 'Scores'} are from {images}"
        overlap = f", excluding {excluded} images that share a patient or a duplicate with training or validation data"
        sentences.append(text + ("" if excluded == "0" else overlap) + ".")
    unchecked = [(d.unchecked_overlap, e.name) for e in block.entries for d in e.datasets if d.unchecked_overlap]
    for subject, pairs in group_by(unchecked, lambda pair: pair[0]).items():
        names = join_words(name for _, name in pairs)
        sentences.append(
            f"Overlap of {subject} between {block.tested_on} and the training data of {names} was not checked."
        )
    return sentences


def _count_images(entries: Sequence[Entry]) -> str:
    """Count the distinct images of each seed, so that test folds add up and repeated external images do not."""
    counts = []
    for entry in entries:
        columns = ("seed_index", "id_index", "group_index", "true_lesions")
        seeds, ids, groups, lesion_counts = (entry.cases[column].to_numpy() for column in columns)
        for seed in range(len(entry.folds_by_seed)):
            is_lesion, is_normal = (seeds == seed) & (lesion_counts > 0), (seeds == seed) & (lesion_counts == 0)
            selections = (ids[seeds == seed], ids[is_lesion], groups[is_lesion], ids[is_normal])
            counts.append([np.count_nonzero(np.bincount(values)) for values in selections])
    total, lesions, group_count, normals = map(format_range, zip(*counts, strict=True))
    images, groups_text = _pluralize(total, "image"), _pluralize(group_count, "group")
    return f"{images} ({lesions} with a lesion, in {groups_text}, and {normals} normal)"


def _pluralize(count: str, noun: str) -> str:
    return f"{count} {noun}{'' if count == '1' else 's'}"


def _describe_dataset(name: str, facts: Mapping[str, Any]) -> str:
    text = f"{name} has {facts['n_images']} annotated images (fingerprint {facts['fingerprint']})."
    labels, published = facts.get("labels", {}), facts.get("published") or {}
    if differing := [label for label, count in published.items() if labels.get(label, 0) != count]:
        counts = join_words(f"{labels.get(label, 0)} of {published[label]} {label}" for label in differing)
        is_incomplete = any(labels.get(label, 0) < published[label] for label in differing)
        text += f" This copy {'is incomplete' if is_incomplete else 'differs from the published dataset'}:"
        text += f" it has {counts} images."
    return text + _describe_grouping(facts)


def _describe_grouping(facts: Mapping[str, Any]) -> str:
    if "grouped_by" not in facts:
        return ""
    evidence = [phrase.replace("`", "'") for phrase in facts["grouped_by"]]
    text = f" Its cases were grouped by {join_words(evidence)}." if evidence else " Each case was a group of its own."
    if not facts.get("n_patients", True):
        text += " No patient ids were known, so one patient may be in several groups."
    return text + (f" Exact repeats of another case numbered {facts['n_repeats']}." if facts["n_repeats"] else "")


def _describe_validation_runs(study: Study) -> str:
    runs = (result for result in study.results if not result.is_tested)
    groups = group_by(runs, lambda run: (run.summary["model"], study.labels.get_training_dataset(run)))
    sentences = []
    for (model, dataset), members in groups.items():
        keys = sorted({key for run in members for key in run.summary.get("swept", ())})
        subject = f"{len(members)} {'runs' if len(members) > 1 else 'run'} of {model} on {dataset}"
        varied = f", which varied {join_words(keys)}," if keys else ""
        sentences.append(f"{subject}{varied} {'were' if len(members) > 1 else 'was'} scored on validation data only.")
    return " ".join(sentences)


def _describe_scoring(study: Study, has_comparisons: bool, reference: str | None) -> str:
    entries = [entry for _, entry in study.iterate_entries()]
    text = (
        "Masks were scored as rasters at the original image size. Dice, IoU, precision and recall are means over the "
        "images with a lesion, and a missed lesion scored 0. Mean IoU and weighted IoU are from the pooled confusion "
        "matrix, with background as a class."
    )
    if any(len(entry.lesions) < len(entry.cases) for entry in entries):
        text += " Normal images gave a false-positive rate, the fraction with any predicted lesion."
    if any(len(entry.folds_by_seed) > 1 for entry in entries):
        text += (
            " Scores were averaged within each seed and then over seeds. 95% intervals combine a bootstrap over groups "
            "(1,000 resamples, the same for every seed) with the variance between seeds, on a t distribution,"
        )
    else:
        text += " 95% intervals are from a bootstrap over groups (1,000 resamples), on a t distribution,"
    text += " and are clipped to the range of the score."
    if has_comparisons:
        text += f" Models were compared {f'with {reference} ' if reference else ''}on shared cases in the same way, "
        text += "with Holm's correction at the 5% level."
    return text


def _describe_detection(subset: ScoredVolumes) -> str:
    result, summary = subset.result, subset.result.summary
    counts = (
        f"{facts['n_volumes']} {f'{name} ' if result.settings else ''}volumes with {facts['n_lesions']} lesions"
        for name, facts in summary["splits"].items()
    )
    text = f"{subset.name} was scored on {join_words(counts)}{', all simulated' if summary['simulated'] else ''}. "
    text += f"Lesion-free volumes count in the false-positive rate. {summary['rule_text']} {summary['axes']}"
    text += _describe_grouping(summary)
    if not result.settings:
        text += " Overlap with the detector's training data was not checked."
    if result.settings:
        sizes = summary["split_sizes"]
        text += f" It was trained on {sizes['train']} volumes, and its checkpoints and threshold were chosen on "
        text += f"{sizes['val']} validation volumes. The rest of this paragraph describes its first slice detector. "
        text += describe_recipes({subset.name: [result]})
    return text


def _describe_environment(summaries: Sequence[Mapping[str, Any]]) -> str:
    runs = [summary for summary in summaries if "versions" in summary and "hardware" in summary]
    if not runs:
        return ""
    software = join_words(f"{name} {version}" for run in runs for name, version in run["versions"].items())
    hardware = join_words(f"{run['hardware']['name']} (CPU threads: {run['hardware']['threads']})" for run in runs)
    return f"The software was {software}. The runs used {hardware}."
