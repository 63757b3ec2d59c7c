"""Hyperparameter search with Optuna. Hydra's own plug-in requires an old Optuna and stops at a failed trial."""

import itertools
import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from bus_seg.core.errors import InputError
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.sweeps import JobRecord
from bus_seg.training.job import Job
from bus_seg.training.launcher import JobLauncher
from bus_seg.training.overrides import expand_override
from bus_seg.training.sweep_plan import SweepPlan
from bus_seg.utils.specs import instantiate_spec

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from optuna.trial import FrozenTrial, TrialState
except ImportError:
    raise InputError('hydra/sweeper=optuna needs the extra "optuna": pip install ".[optuna]"') from None

# A search over these would select an easy validation set, so each trial runs all of their values.
REPEATED_KEYS = ("seed", "split.seed", "fold", "dataset")
SIGNIFICANT_DIGITS = 4  # of a sampled float, which becomes part of a run's name
OBJECTIVE_NAMES = {"val_dice": "validation Dice", "val_sensitivity": "validation sensitivity"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchSettings:
    """The settings under `hydra.sweeper`, which conf/hydra/sweeper/optuna.yaml describes."""

    n_trials: int
    n_jobs: int | None
    direction: str
    study_name: str | None
    storage: str | None
    sampler: dict[str, Any]
    params: dict[str, str] | None

    def __post_init__(self) -> None:
        for name, value in (("n_trials", self.n_trials), ("n_jobs", 1 if self.n_jobs is None else self.n_jobs)):
            if type(value) is not int or value < 1:
                raise InputError(f"hydra.sweeper.{name} must be an integer of at least 1, got {value!r}.")
        if self.direction != "maximize":
            raise InputError(
                f"hydra.sweeper.direction must be maximize, got {self.direction!r}: a job returns a score."
            )


class OptunaSearch:
    """Maximises the validation score over the swept settings, and then scores only the best trial on test data.

    Args:
        settings: The settings under `hydra.sweeper`.
        plan: The sweep, whose swept overrides are the search space.
    """

    def __init__(self, settings: SearchSettings, plan: SweepPlan) -> None:
        self._settings, self._plan = settings, plan
        self._distributions = {
            key: _create_distribution(override)
            for key, override in plan.task_overrides.items()
            if override.is_sweep_override() and key not in REPEATED_KEYS
        }
        if not self._distributions:
            example = "'optimizer.lr=tag(log,interval(1e-4,1e-2))' or loss=dice,hybrid"
            raise InputError(f"hydra/sweeper=optuna has no setting to search. Add one, as in {example}.")

    def run(
        self, launcher: JobLauncher, jobs: Sequence[Job], study_directory: Path
    ) -> tuple[list[JobRecord], list[str]]:
        """Run the remaining trials, and return the best trial's records and overrides.

        Args:
            launcher: Runs the jobs of each trial.
            jobs: The result of `SweepPlan.validate_jobs`, which identifies the study by its settings, code and data.
            study_directory: Where the study is stored, unless `storage` is set.
        """
        study = self._open_study(jobs, study_directory)
        objective_name = OBJECTIVE_NAMES.get(jobs[0].objective, jobs[0].objective)
        trials = self._list_interrupted_trials(study)
        new_count = max(self._settings.n_trials - len(study.trials), 0)
        jobs_per_trial = len(self._plan.list_jobs(dict.fromkeys(self._distributions, "")))
        launcher.job_count = (len(trials) + new_count + 1) * jobs_per_trial
        if study.trials:
            log.info("Resuming the search, with %d trials to run.", len(trials) + new_count)
        batch_size = self._settings.n_jobs or max(launcher.parallel_count // jobs_per_trial, 1)
        # Lazy, so that each batch is sampled after the scores of the previous one are known.
        all_trials = itertools.chain(trials, (self._sample_trial(study) for _ in range(new_count)))
        for batch in itertools.batched(all_trials, batch_size, strict=False):
            self._run_trials(study, batch, launcher, objective_name)

        completed_count = len(study.get_trials(states=[TrialState.COMPLETE]))
        if not completed_count:
            raise InputError(
                f"All {len(study.trials)} trials failed; `bus-seg status` lists the errors. "
                "Correct the settings, or raise hydra.sweeper.n_trials to sample more."
            )
        best = study.best_trial
        overrides = self._format_overrides(best.params)
        log.info("Scoring the best trial on test and external data.")
        records = launcher.launch(self._plan.list_jobs(overrides), [best.number] * jobs_per_trial)
        counts = f"{completed_count} completed, {len(study.trials) - completed_count} failed"
        log.info("Best trial (%s): %d, with %s %.4f. Its settings:", counts, best.number, objective_name, best.value)
        return records, list(overrides.values())

    def _open_study(self, jobs: Sequence[Job], study_directory: Path) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        overrides = self._plan.task_overrides
        swept = sorted(str(override.input_line) for override in overrides.values() if override.is_sweep_override())
        recipes = [[job.origin[key] for key in ("experiment", "recipe", "seed", "fold")] for job in jobs]
        name = self._settings.study_name or compute_digest([swept, recipes])[:16]
        storage = self._settings.storage or JournalStorage(JournalFileBackend(str(study_directory / "optuna.log")))
        return optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)

    def _list_interrupted_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Return the trials that an earlier command left running. Their jobs resume from their checkpoints."""
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            if trial.params.keys() != self._distributions.keys():  # it was interrupted while it was sampled
                study.tell(trial.number, state=TrialState.FAIL)
        return study.get_trials(states=[TrialState.RUNNING])

    def _sample_trial(self, study: optuna.Study) -> optuna.Trial:
        sampler = dict(self._settings.sampler)
        if sampler.get("seed") is not None:
            # With one seed for all trials, a resumed search would repeat its first samples.
            sampler["seed"] = int(compute_digest([sampler["seed"], len(study.trials)])[:8], 16)
        study.sampler = instantiate_spec(sampler)
        return study.ask(self._distributions)

    def _run_trials(self, study: optuna.Study, trials: Sequence[Any], launcher: JobLauncher, objective: str) -> None:
        jobs, numbers = [], []
        for trial in trials:
            for overrides in self._plan.list_jobs(self._format_overrides(trial.params) | {"test": "test=false"}):
                jobs.append(overrides)
                numbers.append(trial.number)
        records = launcher.launch(jobs, numbers)
        for trial in trials:
            scores: list[Any] = [record.score for record in records if record.trial == trial.number]
            settings = shlex.join(self._format_overrides(trial.params).values())
            if None in scores:
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
                log.warning("Trial %d failed: %s", trial.number, settings)
            else:
                study.tell(trial.number, fmean(scores), skip_if_finished=True)
                log.info("Trial %d has %s %.4f: %s", trial.number, objective, fmean(scores), settings)

    def _format_overrides(self, parameters: Mapping[str, Any]) -> dict[str, str]:
        overrides = {}
        for key, distribution in self._distributions.items():
            value = parameters[key]
            if isinstance(distribution, FloatDistribution):
                value = min(max(float(f"{value:.{SIGNIFICANT_DIGITS}g}"), distribution.low), distribution.high)
            overrides[key] = f"{self._plan.task_overrides[key].get_key_element()}={value}"
        return overrides


def _create_distribution(override: Override) -> BaseDistribution:
    """Convert `interval(a,b)`, `int(interval(a,b))`, `range(a,b,step)` or a choice. `tag(log,...)` sets a log scale."""
    sweep = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            low: Any = sweep.start
            high: Any = sweep.end
            distribution_type = IntDistribution if type(low) is type(high) is int else FloatDistribution
            return distribution_type(low, high, log="log" in sweep.tags)
        if isinstance(sweep, RangeSweep) and isinstance(values := sweep.range(), range):
            return IntDistribution(min(values), max(values), step=abs(values.step))
        return CategoricalDistribution([line.partition("=")[2] for line in expand_override(override)])
    except ValueError as error:
        raise InputError(f"{override.input_line} is not a valid search space: {error}") from error
