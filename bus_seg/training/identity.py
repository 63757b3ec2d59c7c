"""A run's identity: the settings and data that determine its model, independent of where files are stored."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bus_seg.core.case import Case
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.run_directory import compute_recipe_digest
from bus_seg.training.fine_tuning import list_trained_runs
from bus_seg.training.job_datasets import get_annotation_options
from bus_seg.training.settings import ModelSettings, Settings
from bus_seg.training.user_code import compute_code_digest, find_user_source_files
from bus_seg.training.variants import NON_IDENTITY_SETTINGS


def describe_identity(settings: Settings, fingerprints: Mapping[str, str], cases: Sequence[Case]) -> dict[str, Any]:
    """Return the record fields that identify a run. Runs with one `recipe` differ only in seed and fold.

    Args:
        settings: The job's settings.
        fingerprints: Fingerprint of each training dataset, by name.
        cases: All cases that are split.
    """
    is_predefined = settings.split.uses_predefined_split(cases)
    values = {k: v for k, v in settings.resolved.items() if k not in (*NON_IDENTITY_SETTINGS, "seed", "fold")}
    values["split"] = values["split"] | {"own": is_predefined}
    if len(fingerprints) == 1 or settings.same_patients:  # it then affects only external data
        del values["same_patients"]
    options, split_seed = get_annotation_options(settings), settings.split.seed
    identity = {
        "experiment": settings.name,
        "model": settings.model.name,
        "trained_on": "+".join(fingerprints),
        "seed": settings.seed,
        "fold": settings.fold,
        "split_seed": settings.seed if split_seed is None else split_seed,
        "fixed_split": compute_digest([(case.id, case.subset) for case in cases])[:16] if is_predefined else None,
        "fingerprint": next(iter(fingerprints.values()))
        if len(fingerprints) == 1
        else compute_digest(dict(fingerprints))[:16],
        "fingerprints": dict(fingerprints),
        "values": options.get("values") or {},
        "accept_predictions": bool(options.get("accept_predictions")),
        "annotation_options": options,
        "settings": _replace_paths_with_digests(values),
    }
    return identity | {"recipe": compute_recipe_digest(identity)}


def describe_starting_weights(model: ModelSettings) -> str:
    """Return the name of a model's starting weights, as reports show it."""
    if not model.pretrained:
        return "random"
    sources = [(model.pretrained, model.encoder)]
    if model.second_pretrained and model.second_encoder:
        sources.append((model.second_pretrained, model.second_encoder))
    names = [Path(weights).name if isinstance(weights, str) else encoder for weights, encoder in sources]
    return " and ".join(filter(None, names)) or ("COCO" if model.kind == "yolo" else "as configured")


def append_code_digest(target: str, digest_file: Callable[[Path], str] = compute_code_digest) -> str:
    """Return `target@digest` for a target in user code, and `target` itself for one in a library.

    Args:
        target: A `_target_` path.
        digest_file: Computes the digest of one source file.
    """
    files = find_user_source_files(target)
    return f"{target}@{compute_digest([digest_file(file) for file in files])[:16]}" if files else target


def _replace_paths_with_digests(value: Any, key: str = "") -> Any:
    """Replace each weight file, split file, run and user-code target by a digest of its content."""
    if isinstance(value, dict):
        return {name: _replace_paths_with_digests(item, str(name)) for name, item in value.items()}
    if key.endswith(("pretrained", "file")) and isinstance(value, str):
        return f"file:{compute_file_digest(Path(value).expanduser())[:16]}"
    if key in ("init", "teacher") and value:
        weights = sorted(compute_file_digest(run.weights) for run in list_trained_runs(value, key))
        return f"runs:{compute_digest(weights)[:16]}"
    if isinstance(value, list):
        return [_replace_paths_with_digests(item, key) for item in value]
    return append_code_digest(value) if key == "_target_" else value
