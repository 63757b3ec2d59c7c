"""The job that trains a 2D model, selects its thresholds and scores it."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from omegaconf import DictConfig

from bus_seg.core.case import Case, Dataset
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.data.cache import ImageCache
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.datasets.samples import Sample, check_classes, compute_fingerprint, read_samples
from bus_seg.datasets.subsets import VAL
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.evaluation.external import ExternalTestSet
from bus_seg.evaluation.results import EvaluationResults
from bus_seg.evaluation.thresholds import select_thresholds
from bus_seg.inference.card import ModelCard
from bus_seg.inference.predictor import Predictor
from bus_seg.inference.runs import load_training_index
from bus_seg.inference.torch_runtime import TorchRuntime, load_module
from bus_seg.modules.base import LesionModule
from bus_seg.modules.serialization import NOT_SAVED
from bus_seg.storage.files import write_json, write_transaction
from bus_seg.storage.run_directory import BASE_MODEL_KIND, FORMAT_VERSION, RunDirectory, read_versioned_json
from bus_seg.training.checkpoints import find_best_epoch
from bus_seg.training.config import resolve_config, resolve_data_settings
from bus_seg.training.costs import count_flops, measure_latency_ms
from bus_seg.training.fine_tuning import BaseModel, FreezeBatchNorm
from bus_seg.training.fitting import train_module
from bus_seg.training.hardware import describe_hardware, get_library_versions
from bus_seg.training.job import Job
from bus_seg.training.job_datasets import JobDatasets, load_job_datasets
from bus_seg.training.scoring import log_dice, score_test_subset
from bus_seg.training.settings import Settings
from bus_seg.training.teacher import Teacher
from bus_seg.training.tracking import Tracker
from bus_seg.training.variants import Variant

log = logging.getLogger(__name__)


class ImageJob(Job):
    """A job on 2D images. `train_and_score` lists its stages.

    Args:
        settings: The resolved settings.
        variant: The overrides that the user typed for this job.
        datasets: The datasets that `settings` name.
    """

    objective = "val_dice"

    def __init__(self, settings: Settings, variant: Variant, datasets: JobDatasets) -> None:
        super().__init__(settings, variant)
        model = settings.model
        if model.kind == "boxes":
            raise InputError(f"model={model.name} predicts boxes and no masks. Use it with experiment=abus.")
        if settings.teacher and model.kind != "semantic":
            raise InputError(f"`teacher` needs a semantic model, got model={model.name} of kind {model.kind!r}.")
        self.datasets = datasets
        self.base_model = BaseModel.select(settings.init, settings.seed, settings.fold) if settings.init else None
        if self.base_model:
            self.base_model.check(settings)

    @classmethod
    def from_config(cls, config: DictConfig, variant: Variant, sweep_id: str | None) -> Self:
        """Load the datasets first, because their classes determine the network."""
        datasets = load_job_datasets(resolve_data_settings(config), sweep_id)
        return cls(resolve_config(config, datasets.training[0].classes), variant, datasets)

    def train_and_score(self, directory: RunDirectory, tracker: Tracker, /, **options: Any) -> None:
        """Train or resume the run, select its thresholds, measure its cost and score it."""
        # Before training, because an external set may raise the `same_patients` question.
        external = self._exclude_overlap(self.datasets.external) if self.settings.test else []
        self.data.cohort.write_split(directory.split)
        torch.manual_seed(self.settings.seed)
        module = self._build_module()
        self.timer.finish_stage("start")

        summary, device = self._train(module, directory, tracker, options)
        self.timer.finish_stage("training")

        card = self._build_card(module)
        saved_module = load_module(directory, card, trust=True)
        summary["flops"] = count_flops(saved_module, card)
        predictor, threshold_rules = self._select_thresholds(card, TorchRuntime(saved_module, device))
        write_transaction(directory.path, {directory.training_index.name: self.training_index.to_bytes()})
        predictor.card.write(directory.card)
        summary |= predictor.card.thresholds | threshold_rules
        self.timer.finish_stage("threshold")

        summary["latency_ms"] = measure_latency_ms(predictor, self.data.get_samples(VAL)[0].image())
        if self.settings.test:
            self._score(directory, predictor, external, summary, device)
        else:
            unscored = {
                "classes": self.settings.classes,
                "tested": False,
                "seconds": self.timer.seconds,
                "datasets": {},
            }
            write_json(directory.summary, {"format_version": FORMAT_VERSION} | summary | unscored)
        self._log_results(directory)

    def evaluate_new_datasets(self, directory: RunDirectory, /) -> None:
        """Score a finished run on the external sets that it lacks, and on its test subset if `test` was false."""
        summary = read_versioned_json(directory.summary)
        scored = {facts["fingerprint"] for facts in summary["datasets"].values()}
        new = [d for d in self.datasets.external if compute_fingerprint(self.samples[d.name]) not in scored]
        if not self.settings.test or (summary["tested"] and not new):
            return super().evaluate_new_datasets(directory)
        names = [dataset.name for dataset in (*([] if summary["tested"] else self.datasets.training), *new)]
        log.info("%s: finished earlier; scoring %s.", directory.path, ", ".join(names))
        self.timer.restart(summary.get("seconds", {}))
        with self.tracker.track(directory):
            device = "cpu" if self.settings.trainer.accelerator == "cpu" else None
            # The user trusts the network that this command names.
            is_trusted = ModelCard.read(directory.card).module["network"] == self.settings.model.untrained_network
            predictor = Predictor.load(directory.path, is_trusted, device)
            # With the rebuilt index, since the saved one may lack patient IDs or have another machine's key.
            external = self._exclude_overlap(new)
            if summary["tested"]:
                results = self._create_results()
                for test_set in external:
                    test_set.score(predictor, results, ImageCache)
                write_transaction(directory.path, results.merge_with_saved(directory))
            else:
                self._score(directory, predictor, external, summary, device)
            self._log_results(directory)

    @property
    def origin(self) -> dict[str, Any]:
        """The shared fields, and whether the split was checked against the base model's and the teacher's data."""
        is_teacher_known = self.teacher is None or self.teacher.training_index.is_complete
        checked = {kind: value and is_teacher_known for kind, value in self.data.cohort.overlap_checked.items()}
        return super().origin | {"overlap_checked": checked}

    @cached_property
    def data(self) -> LesionDataModule:
        """The DataModule, whose split holds out nothing that the base model was trained on."""
        return self.recipe.data(self.datasets.training, seen=self._base_index)

    @cached_property
    def teacher(self) -> Teacher | None:
        """The callback that distils from the run of the `teacher` setting."""
        run = self.settings.teacher
        return Teacher(run, self.data, self.identity["fingerprint"]) if run else None

    @cached_property
    def training_index(self) -> TrainingIndex:
        """The training and validation data of this run, of its base model and of its teacher."""
        inherited = [self._base_index, self.teacher.training_index if self.teacher else None]
        own = self.data.cohort.build_training_index()
        return TrainingIndex.from_union([own, *(index for index in inherited if index is not None)])

    @cached_property
    def samples(self) -> dict[str, list[Sample]]:
        """The samples of each training and external dataset, by name."""
        external = {dataset.name: read_samples(dataset) for dataset in self.datasets.external}
        for samples in external.values():
            check_classes(samples, self.settings.classes)
        cohort = self.data.cohort.samples
        return {d.name: [s for s in cohort if s.case.dataset == d.name] for d in self.datasets.training} | external

    def get_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each training dataset, by name."""
        return {dataset.name: compute_fingerprint(self.samples[dataset.name]) for dataset in self.datasets.training}

    def get_cases(self) -> Sequence[Case]:
        """Return the cases of all training datasets."""
        return [sample.case for sample in self.data.cohort.samples]

    def get_subsets(self) -> Sequence[str]:
        """Return the subset of each case of `get_cases`."""
        return self.data.cohort.subsets

    def describe_starting_weights(self) -> str:
        """Return the base model's name, or that of the pretrained weights."""
        return self.base_model.name if self.base_model else super().describe_starting_weights()

    def check(self) -> None:
        """Raise `InputError` if the teacher was trained on another split."""
        _ = self.teacher

    def build_models(self) -> None:
        """Build the module with its starting weights, and run one forward pass."""
        module, size = self._build_module().eval(), self.settings.image_size
        try:
            with torch.no_grad():
                module(torch.zeros(1, 1, size, size, dtype=torch.uint8))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"model={self.settings.model.name} fails on a 3-channel image with image_size={size}: "
                f"{type(error).__name__}: {get_first_line(error)}"
            ) from error

    def validate_dry_run(self) -> None:
        """Also compare the external sets with the training data, which may raise the `same_patients` question."""
        super().validate_dry_run()
        self._exclude_overlap(self.datasets.external)

    @cached_property
    def _base_index(self) -> TrainingIndex | None:
        return load_training_index(self.settings.init) if self.settings.init else None

    def _build_module(self) -> LesionModule:
        if self.base_model:
            return self.base_model.build_module(self.settings)
        if self.settings.model.infers_diagnoses:
            return self.recipe.module(diagnoses=self.data.has_both_pathologies)
        return self.recipe.module()

    def _train(
        self, module: LesionModule, directory: RunDirectory, tracker: Tracker, options: dict[str, Any]
    ) -> tuple[dict[str, Any], str]:
        """Write the best weights. Return the summary fields that describe the training, and its device."""
        callbacks = [*([FreezeBatchNorm()] if self.base_model else []), *([self.teacher] if self.teacher else [])]
        result = train_module(
            self.recipe, module, self.data, directory, callbacks, logger=tracker.create_logger(), **options
        )
        history = result.history
        best = find_best_epoch(history, module.monitor)
        return {
            "kind": "run",
            **self.origin,
            "val_dice": best["val_dice"],
            "best_epoch": best["epoch"],
            "epochs": len(history),
            "n_validations": sum(not math.isnan(row["val_dice"]) for row in history),
            "steps": result.step_count or self.settings.steps,
            "stopped_early": result.stopped_early,
            "optimizer": result.optimizer,
            "teacher": self.teacher.card.origin["model"] if self.teacher else None,
            "training_seconds": round(sum(row["seconds"] for row in history), 1),
            "parameters": sum(parameter.numel() for parameter in module.network.parameters()),
            "hardware": describe_hardware(torch.device(result.device)),
            "versions": get_library_versions(),
            "split_sizes": dict(Counter(self.data.cohort.subsets)),
        }, result.device

    def _build_card(self, module: LesionModule) -> ModelCard:
        spec = module.get_prediction_spec()
        if spec["network"] == NOT_SAVED:
            spec["network"] = self.settings.model.untrained_network
        return ModelCard(module.classes, self.data.preprocess, module.decoder, spec, self.origin)

    def _select_thresholds(self, card: ModelCard, runtime: TorchRuntime) -> tuple[Predictor, dict[str, Any]]:
        """Return the predictor with its thresholds, and the summary fields that say how they were selected."""
        model = self.settings.model
        decoder, rules = select_thresholds(
            Predictor(card, runtime),
            self.data,
            base_decoder=self.base_model.card.decoder if self.base_model else None,
            min_threshold=model.confidence,
            missed_target=model.missed_target,
            max_threshold=model.highest_confidence,
            normal_fp_target=model.normal_fp_target,
        )
        return Predictor(replace(card, decoder=decoder), runtime), rules

    def _score(
        self,
        directory: RunDirectory,
        predictor: Predictor,
        external: Sequence[ExternalTestSet],
        summary: dict[str, Any],
        device: str | None,
    ) -> None:
        """Score the test subset and the external sets, and write the result files with `summary`'s fields."""
        if self.base_model:
            self._score_base_model(self.base_model, directory.base_model_results, device)
        results = self._create_results()
        score_test_subset(predictor, self.data, results, overlap_checked=self.origin["overlap_checked"])
        for test_set in external:
            test_set.score(predictor, results, ImageCache)
        self.timer.finish_stage("scoring")
        leak_count = sum(facts.get("n_leaked", 0) for facts in results.datasets.values())
        summary = summary | {"tested": True, "n_leaked": leak_count, "seconds": self.timer.seconds}
        write_transaction(directory.path, results.encode_files(results.build_summary(summary)))

    def _score_base_model(self, base_model: BaseModel, directory: RunDirectory, device: str | None) -> None:
        """Score the base model on this run's test subset and under its origin, so that a report pairs the two."""
        results, name = self._create_results(), f"{base_model.name}, unchanged"
        score_test_subset(Predictor.load(base_model.run_directory.path, trust=True, device=device), self.data, results)
        fields = self.origin | {"kind": BASE_MODEL_KIND, "model": name, "variant": name} | base_model.card.thresholds
        directory.path.mkdir(exist_ok=True)
        write_transaction(directory.path, results.encode_files(results.build_summary(fields)))

    def _exclude_overlap(self, datasets: Sequence[Dataset]) -> list[ExternalTestSet]:
        classes, same_patients = self.settings.classes, self.settings.same_patients
        return [
            ExternalTestSet.from_dataset(dataset, classes, self.training_index, same_patients) for dataset in datasets
        ]

    def _create_results(self) -> EvaluationResults:
        return EvaluationResults(self.settings.classes, self.settings.keep_columns)

    def _log_results(self, directory: RunDirectory) -> None:
        summary = read_versioned_json(directory.summary)
        if summary["tested"]:
            samples = {sample.case.key: sample for samples in self.samples.values() for sample in samples}
            self.tracker.log_results(summary, samples)
        else:
            self.tracker.log_metrics({"val_dice": summary["val_dice"]})
        log_dice(summary)
