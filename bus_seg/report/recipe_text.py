"""Sentences that describe how models were trained. A fact that a run did not record is omitted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bus_seg.report.aggregation import group_by
from bus_seg.report.saved_results import SavedResult
from bus_seg.report.scores import format_range
from bus_seg.storage.run_directory import DETECTION_KIND

LOSS_TERMS = {"cross_entropy": "cross-entropy", "focal": "focal", "dice": "Dice", "iou": "IoU", "ms_ssim": "MS-SSIM"}
AUGMENTATIONS = {
    "scale": "scaling by up to {:.0%}",
    "stretch": "horizontal stretching by up to {:.0%}",
    "translate": "translation by up to {:.0%}",
    "rotate": "rotation by up to {:g} degrees",
    "flip": "horizontal flips (p={:g})",
    "mosaic": "mosaics (p={:g})",
    "scanner": "simulated scanner effects (p={:g})",
    "calipers": "synthetic calipers (p={:g})",
    "gamma": "gamma changes (p={:g})",
    "jitter": "intensity jitter (p={:g})",
    "blur": "Gaussian blur (p={:g})",
}
THRESHOLD_RULES = {
    "validation normals": "a score threshold set on validation data, from its normal images",
    "local normals": "a score threshold set on the normal images of the training and validation data",
    "validation lesions": "a score threshold set on validation data, from its lesions under simulated scanner effects",
    "parent": "the score threshold of the base model",
    "given": "a score threshold specified at evaluation",
}
MALIGNANCY_RULES = {
    "validation": "set on validation data, at the highest sum of sensitivity and specificity",
    "too few cases": "not set on validation data, which had too few benign or malignant lesions",
    "no separation": "not set on validation data, where no threshold separated benign from malignant lesions",
    "parent": "that of the base model",
}

type Describer = Callable[[Sequence[SavedResult]], str | None]


def describe_recipes(variants: Mapping[str, Sequence[SavedResult]]) -> str:
    """Return a sentence for each aspect of training, which names the `variants` only where they differ."""
    aspects: dict[str, Describer] = {
        "Training started from": _describe_each(_describe_initialization),
        "Training used": _describe_seeds,
        "Training ran": _describe_budget,
        "The optimiser was": _describe_each(_describe_optimizer),
        "The learning rate schedule was": _describe_each(_describe_schedule),
        "The loss was": _describe_each(_describe_loss),
        "Augmentation was": _describe_each(_describe_augmentation),
        "The scored weights were": _describe_each(_describe_checkpoint),
        "Predictions used": _describe_each(_describe_threshold),
        "The malignancy threshold was": _describe_each(_describe_malignancy_threshold),
    }
    sentences = []
    for opening, describe in aspects.items():
        names_by_phrase = group_by(variants, {name: describe(results) for name, results in variants.items()}.get)
        if clauses := _attribute_phrases(names_by_phrase):
            sentences.append(f"{opening} {'; '.join(clauses)}.")
    return " ".join(sentences)


def join_words(items: Iterable[str]) -> str:
    """Return the distinct `items` as "a, b and c"."""
    *first, last = dict.fromkeys(items)
    return f"{', '.join(first)} and {last}" if first else last


def _attribute_phrases(names_by_phrase: Mapping[str | None, list[str]]) -> list[str]:
    if len(names_by_phrase) == 1:
        return [phrase for phrase in names_by_phrase if phrase]
    *others, commonest = sorted(names_by_phrase, key=lambda phrase: len(names_by_phrase[phrase]))
    is_abbreviated = None not in names_by_phrase and len(names_by_phrase[commonest]) > 2
    clauses = [f"{phrase} for {join_words(names_by_phrase[phrase])}" for phrase in others if phrase]
    remaining = "the other models" if is_abbreviated else join_words(names_by_phrase[commonest])
    return clauses + ([f"{commonest} for {remaining}"] if commonest else [])


def _describe_each(describe: Callable[[SavedResult], str | None]) -> Describer:
    """Join the phrases of a variant's runs, which may differ between seeds."""

    def describe_all(results: Sequence[SavedResult]) -> str | None:
        phrases = dict.fromkeys(filter(None, map(describe, results)))
        return " or, depending on the run, ".join(phrases) or None

    return describe_all


def _describe_initialization(result: SavedResult) -> str:
    source = result.summary["starting_weights"]
    if result.settings.get("init"):
        return f"the base model {source}"
    if source in ("random", "COCO"):
        return f"{source} weights"
    return (
        "the weights that the network loads itself" if source == "as configured" else f"pretrained weights ({source})"
    )


def _describe_seeds(results: Sequence[SavedResult]) -> str:
    if members := results[0].summary.get("members"):
        return f"the seeds or folds of an ensemble of {members} runs"
    seeds = sorted({result.seed for result in results})
    return f"{'seeds' if len(seeds) > 1 else 'seed'} {join_words(map(str, seeds))}"


def _describe_budget(results: Sequence[SavedResult]) -> str:
    settings, summaries = results[0].settings, [result.summary for result in results]
    unit = "steps" if settings.get("steps") and any(summary.get("steps") for summary in summaries) else "epochs"
    counts = [summary[unit] for summary in summaries if summary.get(unit)]
    text = f"for {format_range(counts)} {unit.removesuffix('s') if set(counts) == {1} else unit} " if counts else ""
    text += "(with early stopping) " if any(summary.get("stopped_early") for summary in summaries) else ""
    text += f"at {settings['image_size']} px with batch size {settings['batch_size']}"
    if weights := settings.get("sampling_weights"):
        text += f", with sampling weights {join_words(f'{name}={weight}' for name, weight in weights.items())}"
    return text + (", on images cleaned of text and calipers" if settings["clean"] else "")


def _get_module(result: SavedResult) -> dict[str, Any]:
    return result.settings["model"].get("module", {})


def _describe_optimizer(result: SavedResult) -> str | None:
    optimizer = result.summary.get("optimizer") or _get_module(result).get("optimizer")
    if not optimizer:
        is_automatic = result.settings["model"]["kind"] == "yolo"
        return "chosen by Ultralytics' rule for optimizer=auto" if is_automatic else None
    titles = {"lr": "base learning rate", "momentum": "momentum", "weight_decay": "weight decay"}
    details = ", ".join(
        f"{title} {optimizer[key]:g}" for key, title in titles.items() if optimizer.get(key) is not None
    )
    return (optimizer.get("name") or _get_class_name(optimizer)) + (f" ({details})" if details else "")


def _describe_schedule(result: SavedResult) -> str | None:
    module = _get_module(result)
    if not (scheduler := module.get("scheduler")):
        defaults = {"SemanticModule": "cosine with a warm-up", "YoloModule": "Ultralytics' default"}
        return defaults.get(_get_class_name(module))
    if "shape" not in scheduler:
        return _describe_call(scheduler)
    warmup = f" with a warm-up over {100 * scheduler['warmup']:g}% of the steps" if scheduler.get("warmup") else ""
    return scheduler["shape"] + warmup


def _describe_loss(result: SavedResult) -> str | None:
    module, summary = _get_module(result), result.summary
    if _get_class_name(module) == "YoloModule":
        text = f"Ultralytics' YOLO {'detection' if result.kind == DETECTION_KIND else 'segmentation'} loss"
    elif not (loss := module.get("loss")):
        return None
    elif loss.get("_target_", "").startswith("bus_seg.") and "cross_entropy" in loss:
        weights = {title: loss[key] for key, title in LOSS_TERMS.items() if loss.get(key)}
        text = " + ".join(title if weight == 1 else f"{weight:g} x {title}" for title, weight in weights.items())
        text += " (overlap terms only for the classes in an image)" if loss.get("present_only") else ""
    else:
        text = _describe_call(loss)
    if class_weights := result.settings.get("class_weights"):
        text += f" with class weights {join_words(f'{name}={weight:g}' for name, weight in class_weights.items())}"
    if summary.get("malignancy_threshold_rule") and summary["classes"] == ["lesion"]:
        text += " with a malignancy classification term"
    return text + (f" with distillation from {summary['teacher']}" if summary.get("teacher") else "")


def _describe_augmentation(result: SavedResult) -> str:
    augment = result.settings["augment"]
    if not augment.get("_target_", "bus_seg.").startswith("bus_seg."):
        return _describe_call(augment)
    phrases = [template.format(augment[key]) for key, template in AUGMENTATIONS.items() if augment.get(key)]
    phrases += map(_describe_call, augment.get("transforms") or ())
    return join_words(phrases) if phrases else "off"


def _describe_checkpoint(result: SavedResult) -> str | None:
    summary = result.summary
    validation_count = summary.get("n_validations")
    if validation_count is None and result.history is not None and "val_dice" in result.history:
        validation_count = result.history["val_dice"].count()
    if not validation_count:
        return None
    decay = _get_module(result).get("ema_decay")
    weights = f"the moving average (decay {decay:g})" if decay else "those"
    if validation_count > 1:
        return f"{weights} of the epoch with the highest validation Dice"
    is_last = summary.get("best_epoch") == summary.get("epochs")
    return f"{weights} of the {'last' if is_last else 'only validated'} epoch, with no checkpoint selection"


def _describe_threshold(result: SavedResult) -> str | None:
    rule, threshold = result.summary.get("threshold_rule"), result.summary.get("confidence")
    if rule == "fixed":
        return f"a fixed score threshold of {threshold:g}" if threshold else None
    return THRESHOLD_RULES.get(rule or "")


def _describe_malignancy_threshold(result: SavedResult) -> str | None:
    rule = result.summary.get("malignancy_threshold_rule")
    if rule in ("too few cases", "no separation"):
        return f"{result.summary['malignant_from']:g}, {MALIGNANCY_RULES[rule]}"
    return MALIGNANCY_RULES.get(rule or "")


def _get_class_name(spec: Mapping[str, Any]) -> str:
    """The records follow a user's own `_target_` with @ and a digest of its code."""
    return spec.get("_target_", "").partition("@")[0].rpartition(".")[2]


def _describe_call(spec: Any) -> str:
    if not isinstance(spec, dict) or "_target_" not in spec:
        return f"[{', '.join(map(_describe_call, spec))}]" if isinstance(spec, list) else str(spec)
    arguments = ", ".join(f"{key}={_describe_call(value)}" for key, value in spec.items() if not key.startswith("_"))
    return _get_class_name(spec) + (f"({arguments})" if arguments else "")
