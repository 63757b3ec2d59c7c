"""Names that distinguish the recipes of one model by the settings that the user typed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bus_seg.report.aggregation import group_by
from bus_seg.report.saved_results import SavedResult
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.run_directory import BASE_MODEL_KIND


@dataclass(frozen=True)
class NamedVariant:
    """One recipe of a model.

    Args:
        model: The model's name.
        labels: The settings that identify the recipe, as typed.
        values: Every scalar setting by dotted key: as typed, or else as resolved.
    """

    model: str
    labels: dict[str, str]
    values: dict[str, str]

    @property
    def details(self) -> str:
        """The labels as text, as in "augment=none, loss=dice"."""
        return ", ".join(f"{key}={value}" for key, value in self.labels.items())

    @property
    def name(self) -> str:
        """The name in tables and figures, as in "unet (augment=none, loss=dice)"."""
        return f"{self.model} ({self.details})" if self.labels else self.model


def compute_recipe_key(result: SavedResult) -> str:
    """Return a digest that is equal for results of one model with equal settings, apart from the split."""
    return compute_digest([result.summary["model"], sorted(_flatten_settings(result).items())])


def name_variants(results: Sequence[SavedResult]) -> dict[SavedResult, NamedVariant]:
    """Name the `results` of one model on one training dataset. Different recipes get different names.

    A name has the swept settings, as in logs and directories. Recipes from separate commands also get the typed
    settings in which they differ. Resolved settings are the last resort, for runs that recorded nothing typed.
    """
    recipes = list(group_by(results, compute_recipe_key).values())
    resolved = [_flatten_settings(recipe[0]) for recipe in recipes]
    typed = [_merge_overrides(recipe) for recipe in recipes]
    keys = {key for result in results for key in result.summary.get("swept", ())}
    keys |= {key for key in set().union(*typed) - keys if _is_varying(key, typed, resolved)}
    labels = [{key: overrides[key] for key in sorted(keys) if key in overrides} for overrides in typed]
    for indices in group_by(range(len(recipes)), lambda index: str(labels[index])).values():
        for key in _find_distinguishing_keys([resolved[index] for index in indices]):
            for index in indices:
                labels[index][key] = resolved[index].get(key, "null")
    return {
        result: NamedVariant(result.summary["model"], labels[index], resolved[index] | typed[index] | labels[index])
        for index, recipe in enumerate(recipes)
        for result in recipe
    }


def _merge_overrides(recipe: Sequence[SavedResult]) -> dict[str, str]:
    """Seeds may come from commands that spelled a value differently. The spelling of the widest sweep wins."""
    if recipe[0].kind == BASE_MODEL_KIND:
        return {}
    summaries = sorted((result.summary for result in recipe), key=lambda summary: len(summary.get("swept", ())))
    return {key: value for summary in summaries for key, value in summary.get("overrides", {}).items()}


def _is_varying(key: str, typed: Sequence[Mapping[str, str]], resolved: Sequence[Mapping[str, str]]) -> bool:
    """A value that one command typed and another took as the default does not vary."""
    if len({overrides.get(key) for overrides in typed}) < 2:
        return False
    subtrees = [{name: flat[name] for name in flat if name == key or name.startswith(f"{key}.")} for flat in resolved]
    return any(subtree != subtrees[0] for subtree in subtrees)


def _find_distinguishing_keys(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """Return a few short keys whose values separate all `settings`. Interpolation repeats values under longer keys."""

    def count_distinct(keys: Sequence[str]) -> int:
        return len({tuple(flat.get(key) for key in keys) for flat in settings})

    selected: list[str] = []
    # The experiment's name is the least informative key.
    for key in sorted(set().union(*settings), key=lambda key: (key == "name", len(key), key)):
        if len(settings) > 1 and count_distinct([*selected, key]) > count_distinct(selected):
            selected.append(key)
    return selected


def _flatten_settings(result: SavedResult) -> dict[str, str]:
    """An unchanged base model depends on `init` alone, whatever the settings of the run that fine-tuned it."""
    if result.kind == BASE_MODEL_KIND:
        return _flatten({"init": result.settings.get("init")})
    return _flatten({key: value for key, value in result.settings.items() if key != "split"})


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat
