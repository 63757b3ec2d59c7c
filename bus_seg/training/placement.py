"""Selection of the directory that a job writes to."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.run_directory import RunDirectory, read_versioned_json
from bus_seg.training.fine_tuning import list_trained_runs
from bus_seg.training.settings import Settings
from bus_seg.training.variants import Variant

# The suffix is typed overrides or a digest. A directory that a user renamed to `seed0-old` does not match.
RUN_NAME = re.compile(r"(?P<stem>seed\d+(-fold\d+)?)(?P<suffix>-[0-9a-f]{8}|-.+=.*|)")
MAX_SUFFIX_LENGTH = 100


@dataclass(frozen=True)
class RunLocator:
    """Finds a job's existing run directory, or names a new one.

    Args:
        settings: The job's settings.
        identity: The job's fields from `describe_identity`.
        has_same_data: Tells whether a run of the job's recipe, seed and fold also has its split.
    """

    settings: Settings
    identity: Mapping[str, Any]
    has_same_data: Callable[[RunDirectory], bool]

    @property
    def stem(self) -> str:
        """`seed<k>`, or `seed<k>-fold<n>` under k-fold."""
        return f"seed{self.settings.seed}" + (f"-fold{self.settings.fold}" if self.settings.split.folds else "")

    @property
    def default_parent(self) -> Path:
        """`<out>/<experiment>/<model>/<dataset>`."""
        names = (sanitize_directory_name(self.identity[key]) for key in ("experiment", "model", "trained_on"))
        return self.settings.out.joinpath(*names)

    def select_parent(self) -> Path:
        """Return the parent of a new run: `default_parent`, unless the base model or the teacher is stored there.

        A run inside that directory would make it a mixture of recipes, which no command accepts as a model.
        """
        out, names = self.settings.out, list(self.default_parent.parts[-3:])
        for key, run, label in (
            ("init", self.settings.init, "fine-tuned"),
            ("teacher", self.settings.teacher, "distilled"),
        ):
            if not run:
                continue
            model_path = Path(run).expanduser().resolve()
            parents = {member.path.resolve().parent for member in list_trained_runs(run, key)}
            is_directory_of_runs = any(parent.is_relative_to(model_path) for parent in parents)
            if is_directory_of_runs and out.resolve().is_relative_to(model_path):
                raise InputError(f"{key}={run} contains out={out}. Give `{key}` a run's directory, or another `out`.")
            for depth in range(len(names)):
                path = out.joinpath(*names[: depth + 1]).resolve()
                if path == model_path or (depth == len(names) - 1 and path in parents):
                    names[depth] += f"-{label}"
        return out.joinpath(*names)

    def list_runs(self) -> list[RunDirectory]:
        """Return the runs of any recipe, seed and fold that are stored beside the job's."""
        parents = dict.fromkeys([self.select_parent(), self.default_parent])
        jobs = (path for parent in parents for path in sorted(parent.glob("seed*/job.json")))
        return [RunDirectory(path.parent) for path in jobs if RUN_NAME.fullmatch(path.parent.name)]

    def locate(self, variant: Variant) -> tuple[RunDirectory, Variant]:
        """Return the job's directory, and `variant` with the keys that earlier commands typed for its recipe."""
        runs = [(run, RUN_NAME.fullmatch(run.path.name).groupdict()) for run in self.list_runs()]  # type: ignore[union-attr]
        plain_variant = Variant()
        for run in (run for run, name in runs if name["stem"] == self.stem):
            record = read_versioned_json(run.job)
            if record["recipe"] == self.identity["recipe"] and self.has_same_data(run):
                return run, variant.merge_with(Variant.from_record(record))
            if run.path.name == self.stem:
                plain_variant = Variant.from_record(record)
        suffixes = []
        for run, name in runs:
            if name["stem"] != self.stem and (sibling := self._read_if_same_recipe(run)):
                suffixes, variant = [name["suffix"]], variant.merge_with(Variant.from_record(sibling))
                break
        parent = self.select_parent()
        paths = (
            parent / f"{self.stem}{suffix}" for suffix in chain(suffixes, self._list_suffixes(variant, plain_variant))
        )
        return RunDirectory(next(path for path in paths if not any(path.glob("[!.]*")))), variant

    def _read_if_same_recipe(self, run: RunDirectory) -> dict[str, Any] | None:
        with suppress(InputError):  # a damaged run of another seed must not stop this one
            record = read_versioned_json(run.job)
            fixed_split = self.identity["fixed_split"]
            if record["recipe"] == self.identity["recipe"] and record.get("fixed_split", fixed_split) == fixed_split:
                return record
        return None

    def _list_suffixes(self, variant: Variant, plain_variant: Variant) -> Iterator[str]:
        """Yield suffixes in order of preference. None depends on the seed.

        Args:
            variant: The job's variant.
            plain_variant: The variant of the run that has no suffix.
        """
        swept = _format_suffix(variant.swept_values)
        yield swept
        if not swept:
            yield _format_suffix({k: v for k, v in variant.overrides.items() if plain_variant.overrides.get(k) != v})
        for attempt in count():
            yield f"{swept}-{compute_digest([self.identity['recipe'], attempt])[:8]}"


def sanitize_directory_name(name: str) -> str:
    """Replace the characters of `name` that are unsafe in a path component."""
    return re.sub(r"[^\w+.-]|^\.", "_", name)


def _format_suffix(values: Mapping[str, str]) -> str:
    pairs = (map(sanitize_directory_name, (key, re.sub(r"[\[\]{} ]", "", value))) for key, value in values.items())
    text = ",".join(map("=".join, pairs))
    if len(encoded := text.encode()) > MAX_SUFFIX_LENGTH:
        text = f"{encoded[:MAX_SUFFIX_LENGTH].decode(errors='ignore')}-{compute_digest(text)[:8]}"
    return text and f"-{text}"
