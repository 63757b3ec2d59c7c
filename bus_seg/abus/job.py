"""`experiment=abus`: trains the stages in order, then scores the pipeline and its ablations."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from bus_seg.abus.cache import CachedVolume
from bus_seg.abus.cohort import compute_volume_fingerprint, split_volumes
from bus_seg.abus.crops import CandidateDataModule, CandidateDataset
from bus_seg.abus.dataset import load_volumes
from bus_seg.abus.pipeline import CLASSIFIER, PipelineSteps, VolumeDetector
from bus_seg.abus.plan import list_ablations, plan_stages
from bus_seg.abus.results import DetectionResults
from bus_seg.abus.settings import AbusSettings
from bus_seg.abus.stages import Stage
from bus_seg.abus.tiles import TileDataModule
from bus_seg.core.boxes import Box3D
from bus_seg.core.case import Case
from bus_seg.datasets.subsets import EXTERNAL, TEST, TRAIN, VAL
from bus_seg.metrics.froc import ALL_STAGES, OPERATING_RATE
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.files import read_json, write_transaction
from bus_seg.storage.run_directory import RunDirectory, read_versioned_json
from bus_seg.training.hardware import describe_hardware, get_library_versions
from bus_seg.training.job import Job
from bus_seg.training.settings import Settings
from bus_seg.training.tracking import Tracker
from bus_seg.training.variants import Variant
from bus_seg.utils.progress import track_progress
from bus_seg.utils.specs import instantiate_spec

log = logging.getLogger(__name__)


class VolumeJob(Job):
    """A run of the ABUS pipeline. See `Job` for the arguments."""

    objective = "val_sensitivity"

    def __init__(self, settings: Settings, variant: Variant) -> None:
        super().__init__(settings, variant)
        self.abus = AbusSettings.from_settings(settings)
        volumes = load_volumes(settings.dataset["root"], settings.dataset.get("name", "volumes"))
        self.cohort = split_volumes(volumes, self.abus.spacing, settings.split, settings.seed, settings.fold)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """The stages to train, by name."""
        data_digest = compute_digest([self._compute_fingerprint(subset) for subset in (TRAIN, VAL)])
        return plan_stages(self.settings.model, self.abus, self.identity, data_digest)

    def get_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of the dataset without its external volumes."""
        return {self.cohort.samples[0].case.dataset: self._compute_fingerprint(TRAIN, VAL, TEST)}

    def get_cases(self) -> Sequence[Case]:
        """Return the case of every volume."""
        return [volume.case for volume in self.cohort.samples]

    def get_subsets(self) -> Sequence[str]:
        """Return the subset of every volume."""
        return self.cohort.subsets

    def has_same_data(self, directory: RunDirectory) -> bool:
        """Also compare the external volumes. Other ones get their own run, which copies the trained stages."""
        summary = read_versioned_json(directory.summary) if directory.is_finished else {}
        return super().has_same_data(directory) and summary.get("external") in (
            None,
            self._compute_fingerprint(EXTERNAL),
        )

    def build_models(self) -> None:
        """Build each stage with its starting weights, and run each slice detector on one tile."""
        tile = torch.zeros(1, 1, self.settings.image_size, self.settings.image_size, dtype=torch.uint8)
        for name, stage in self.stages.items():
            network = instantiate_spec(stage.module).network
            if name != CLASSIFIER:
                with torch.no_grad():
                    network.eval().detect_boxes(tile)

    def train_and_score(self, directory: RunDirectory, tracker: Tracker, /, **options: Any) -> None:
        """Train or resume each stage, select the threshold on validation, and score the held-out volumes."""
        self.cohort.write_split(directory.split)
        self.timer.finish_stage("start")
        detector = self._train_stages(directory, tracker, options)
        self.timer.finish_stage("training")
        validation = self._score_subsets(directory, detector, [VAL], {ALL_STAGES: detector.steps})
        detector.threshold = min(validation.compute_froc(VAL).find_threshold(OPERATING_RATE), 1.0)
        detector.write_card(directory, {name: stage.network for name, stage in self.stages.items()})
        self.timer.finish_stage("threshold")
        variants = list_ablations(detector.steps)
        results = self._score_subsets(directory, detector, [TEST, EXTERNAL] if self.settings.test else [], variants)
        self.timer.finish_stage("scoring")
        validation_scores = validation.summarize_subset(VAL)
        metadata = self._describe_run(directory, detector) | {"variants": list(variants)}
        summary, files = results.serialize(metadata | {"val_sensitivity": validation_scores["mean_sensitivity"]})
        write_transaction(directory.path, files)
        _log_scores(tracker, {VAL: validation_scores, **summary["splits"]})

    def evaluate_new_datasets(self, directory: RunDirectory, /) -> None:
        """Score the held-out volumes of a run that finished with `test=false`."""
        if not self.settings.test or read_versioned_json(directory.summary).get("tested", True):
            return super().evaluate_new_datasets(directory)
        with self.tracker.track(directory):
            self.train_and_score(directory, self.tracker)

    @property
    def _loader_options(self) -> dict[str, Any]:
        return {"batch_size": self.settings.batch_size, "seed": self.settings.seed, "workers": self.settings.workers}

    def _compute_fingerprint(self, *subsets: str) -> str:
        return compute_volume_fingerprint(self.cohort.select(*subsets))

    def _train_stages(self, directory: RunDirectory, tracker: Tracker, options: dict[str, Any]) -> VolumeDetector:
        abus, device = self.abus, str(self.recipe.trainer(logger=False, **options).strategy.root_device)
        networks = {
            name: stage.train(directory, self._build_tile_data, self.recipe, tracker, **options)
            for name, stage in self.stages.items()
            if name != CLASSIFIER
        }
        steps = PipelineSteps(list(networks), abus.fusion, abus.linking, abus.suppression, abus.classifier)
        detector = VolumeDetector(networks, steps, abus.spacing, device=device)
        if not abus.classifier:
            return detector
        options = options | {"max_epochs": abus.classifier_epochs}
        networks[CLASSIFIER] = self.stages[CLASSIFIER].train(
            directory, lambda: self._mine_candidates(directory, detector), self.recipe, tracker, **options
        )
        return VolumeDetector(networks, steps, abus.spacing, device=device)

    def _build_tile_data(self) -> TileDataModule:
        size, augment = self.settings.image_size, instantiate_spec(self.settings.augment)
        volumes = self.cohort.select(TRAIN), self.cohort.select(VAL)
        return TileDataModule(*volumes, size, self.abus.samples_per_lesion, augment, **self._loader_options)

    def _mine_candidates(self, directory: RunDirectory, detector: VolumeDetector) -> CandidateDataModule:
        def build_dataset(volumes: Sequence[CachedVolume], uses_mining: bool) -> CandidateDataset:
            candidates = [
                detector.propose_candidates(v.voxels, self._get_slice_boxes(directory, detector, v), detector.steps)
                if uses_mining
                else Box3D.concatenate([])
                for v in track_progress(volumes, "Mining candidates", len(volumes))
            ]
            return CandidateDataset(volumes, candidates, self.abus.samples_per_lesion, self.settings.seed)

        training = build_dataset(self.cohort.select(TRAIN), self.abus.mining)
        return CandidateDataModule(training, build_dataset(self.cohort.select(VAL), True), **self._loader_options)

    def _get_slice_boxes(self, run: RunDirectory, detector: VolumeDetector, volume: CachedVolume) -> dict[str, Box3D]:
        return {name: self.stages[name].get_slice_boxes(run, detector, volume) for name in detector.steps.detectors}

    def _score_subsets(
        self, run: RunDirectory, detector: VolumeDetector, subsets: Sequence[str], variants: Mapping[str, PipelineSteps]
    ) -> DetectionResults:
        results, cohort = DetectionResults(self.abus.rule), self.cohort
        indices = [index for subset in subsets for index in cohort.get_indices(subset)]
        for index in track_progress(indices, "Scoring", len(indices)):
            volume = cohort.samples[index]
            slice_boxes = self._get_slice_boxes(run, detector, volume)
            detections = {
                name: volume.grid.to_file(detector.compute_detections(volume.voxels, slice_boxes, steps))
                for name, steps in variants.items()
            }
            row = {"id": volume.case.id, "split": cohort.subsets[index], "group": cohort.groups.names[index]}
            columns = {name: volume.case.extra.get(name) for name in ("site", "view")}
            lesions = [lesion.add_size(volume.grid.header) for lesion in volume.lesions]
            results.add({**row, **columns, "slices": volume.grid.slice_count}, lesions, detections)
        return results

    def _describe_run(self, directory: RunDirectory, detector: VolumeDetector) -> dict[str, Any]:
        stage_summaries = [read_json(directory.get_stage(name).summary) for name in self.stages]
        return {
            **self.origin,
            "simulated": any(volume.case.extra.get("simulated") == "yes" for volume in self.cohort.samples),
            "threshold": detector.threshold,
            "tested": self.settings.test,
            "external": self._compute_fingerprint(EXTERNAL) if self.settings.test else None,
            "split_sizes": dict(Counter(self.cohort.subsets)),
            "training_seconds": round(sum(summary["seconds"] for summary in stage_summaries), 1),
            "seconds": self.timer.seconds,
            "optimizer": stage_summaries[0].get("optimizer"),
            "hardware": describe_hardware(detector.device),
            "versions": get_library_versions(),
            **self.cohort.groups.summarize_dataset(self.identity["trained_on"]),
        }


def _log_scores(tracker: Tracker, scores_by_subset: Mapping[str, Mapping[str, Any]]) -> None:
    sensitivities = {name: scores["sensitivity"][f"{OPERATING_RATE:g}"] for name, scores in scores_by_subset.items()}
    means = {f"{name}/mean_sensitivity": scores["mean_sensitivity"] for name, scores in scores_by_subset.items()}
    tracker.log_metrics({f"{name}/sensitivity": value for name, value in sensitivities.items()} | means)
    text = ", ".join(f"{name} {value:.3f}" for name, value in sensitivities.items())
    log.info("  Sensitivity at %d false positive per volume: %s", OPERATING_RATE, text)
