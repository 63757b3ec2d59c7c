"""The jobs that the arguments of `bus-seg train` describe, and their validation before any of them trains."""

import itertools
import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import resources
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from bus_seg.core.errors import InputError
from bus_seg.storage.sweeps import JobRecord
from bus_seg.training.config import CONFIG_MODULE
from bus_seg.training.entry import VariantParser, describe_job, remove_launcher_settings
from bus_seg.training.fine_tuning import BaseModel
from bus_seg.training.job import Job, create_job
from bus_seg.training.overrides import expand_override, generate_covering_overrides, quote_value, split_override
from bus_seg.training.placement import sanitize_directory_name

ADDED_KEY = re.compile(r"\++(?P<name>(?P<model>model\.)?(?P<key>\w+))[.=]")
SWEEPER_KEY = re.compile(r"[+~]*hydra[./]sweeper")
GROUPS_WITHOUT_SETTINGS = ("hydra", "experiment", "launcher")
FALLBACK_MODELS = {"semantic": "unet", "instance": "yolo11n"}  # their settings fine-tune a model that has no config


class SweepPlan:
    """Expands overrides into jobs. It must be created and used inside `initialize_hydra()`.

    Args:
        overrides: The overrides from `parse_arguments`.
        config_directory: The user's `--config-dir`, or None.

    Attributes:
        hydra_overrides: The overrides of Hydra's own settings, which all jobs have in common.
        task_overrides: The other overrides by key, with those that `hydra.sweeper.params` and `init` add.
        variant_parser: Names each job by its overrides.
        sweep_id: Identifies this command, so that its jobs in one process scan their datasets once.
    """

    def __init__(self, overrides: Sequence[str], config_directory: Path | None) -> None:
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        typed = {split_override(line)[0]: parser.parse_overrides([line])[0] for line in overrides}
        search_path = [f"hydra.searchpath=[{quote_value(f'file://{config_directory}')}]"] if config_directory else []
        self.hydra_overrides = search_path + [str(o.input_line) for o in typed.values() if o.is_hydra_override()]
        typed = {key: override for key, override in typed.items() if not override.is_hydra_override()}

        experiment = expand_override(typed["experiment"]) if "experiment" in typed else []
        sources = [*search_path, *(experiment if len(experiment) == 1 else [])]
        sources += [line for line in self.hydra_overrides if SWEEPER_KEY.match(line)]
        sweeper = hydra.compose("config", sources, return_hydra_config=True).hydra.sweeper
        presets = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
        inherited = _list_inherited_overrides(typed, config_directory)
        self.task_overrides = {
            split_override(line)[0]: parser.parse_overrides([line])[0] for line in (*presets, *inherited)
        } | typed
        self._choices = {key: expand_override(override) for key, override in self.task_overrides.items()}
        swept_keys = tuple(key for key, choices in self._choices.items() if len(choices) > 1)
        self.variant_parser = VariantParser(swept_keys, frozenset(inherited))
        self.sweep_id = uuid.uuid4().hex
        self._configs: dict[tuple[str, ...], DictConfig] = {}

    @cached_property
    def config(self) -> DictConfig:
        """The config of the first job, with its `hydra` node."""
        return self._compose_unchecked([choices[0] for choices in self._choices.values()])

    def list_jobs(self, fixed_overrides: Mapping[str, str] | None = None) -> list[list[str]]:
        """Return the overrides of each job, for every combination of swept values.

        Args:
            fixed_overrides: By key, an override that replaces all values of that key.
        """
        choices = self._choices | {key: [override] for key, override in (fixed_overrides or {}).items()}
        return list(map(list, itertools.product(*choices.values())))

    def validate_jobs(self) -> list[Job]:
        """Create and check enough jobs to use every swept value once, without training, and return them."""
        jobs = [
            create_job(self._compose(overrides), self.variant_parser.parse(overrides), self.sweep_id)
            for overrides in generate_covering_overrides(self._choices)
        ]
        for job in jobs:
            job.check()
        for job in {job.dry_run_key: job for job in jobs if not job.find_run_directory().is_finished}.values():
            job.validate_dry_run()
        return jobs

    def describe_job(self, overrides: Sequence[str]) -> JobRecord:
        """Return the pending record of the job with `overrides`, without loading its data."""
        # Composition is slow, so the seeds and folds of a variant use one config.
        repeats = {line: match for line in overrides if (match := re.fullmatch(r"(seed|fold)=(\d+)", line))}
        common = tuple(line for line in overrides if line not in repeats)
        if common not in self._configs:
            self._configs[common] = self._compose(common)
        config = self._configs[common]
        for match in repeats.values():
            config[match[1]] = int(match[2])
        return describe_job(config, self.variant_parser.parse(overrides))

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        """Compose a job's config. Hydra accepts any key after `+`; one that nothing would read is rejected."""
        config = hydra.compose("config", [*self.hydra_overrides, *overrides])
        if added_keys := list(filter(None, map(ADDED_KEY.match, overrides))):
            declared = self._compose_unchecked([line for line in overrides if not ADDED_KEY.match(line)])
            for added in added_keys:
                if added["key"] not in [*(declared.model if added["model"] else declared), *GROUPS_WITHOUT_SETTINGS]:
                    raise InputError(f"There is no setting {added['name']!r}. `bus-seg train --help` lists them.")
        return remove_launcher_settings(config)

    def _compose_unchecked(self, overrides: Sequence[str]) -> DictConfig:
        return hydra.compose("config", [*self.hydra_overrides, *overrides], return_hydra_config=True)


def _list_inherited_overrides(typed: Mapping[str, Override], config_directory: Path | None) -> list[str]:
    """With `init=RUN`, return the base model's architecture and preprocessing for the keys that are not in `typed`."""
    if "init" not in typed or typed["init"].value() is None:
        return []
    card = BaseModel.select(split_override(expand_override(typed["init"])[0])[1]).card
    name = card.origin["model"]
    directories = filter(None, [config_directory, resources.files(CONFIG_MODULE)])
    has_config = name == sanitize_directory_name(name) and any(
        (directory / "model" / f"{name}.yaml").is_file() for directory in directories
    )
    values = {
        "model": name if has_config else FALLBACK_MODELS[card.decoder.kind],
        "fine_tuning": card.decoder.kind,
        "model.pretrained": False,
        "classes": f"[{','.join(map(quote_value, card.classes))}]",
        "image_size": card.preprocess.size,
        "resize": card.preprocess.resize,
        "clean": card.preprocess.clean,
    }
    if not has_config and "model" not in typed:
        values["model.name"] = quote_value(name)
    return [f"{key}={value}" for key, value in values.items() if key not in typed]
