"""From a volume to scored 3D boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from bus_seg.abus.crops import crop_candidate
from bus_seg.abus.grid import AXES, Grid
from bus_seg.abus.linking import MAX_DETECTIONS, ONE_SLICE, apply_nms, extrude_boxes, fuse_boxes, link_boxes
from bus_seg.abus.volumes import read_calibrated_header
from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.inference.card import read_card
from bus_seg.inference.torch_runtime import load_weights, select_device
from bus_seg.io.volumes import read_voxels
from bus_seg.modules.tensors import to_channels_last
from bus_seg.storage.files import write_json
from bus_seg.storage.run_directory import FORMAT_VERSION, RunDirectory
from bus_seg.utils.specs import check_trust, instantiate_spec

CLASSIFIER = "classifier"
PIXELS_PER_BATCH = 2**19
CROPS_PER_BATCH = 16
VOXELS_PER_CANDIDATE = 20_000
BLANK_RANGE = 8  # a slice whose intensities span no more is skipped


@dataclass(frozen=True)
class PipelineSteps:
    """The names of the slice detectors, and which further steps run. Without `fusion`, NMS merges the detectors."""

    detectors: Sequence[str]
    fusion: bool = True
    linking: bool = True
    suppression: bool = True
    classifier: bool = True


@dataclass(frozen=True)
class Detections:
    """The detections in one volume, in descending order of probability.

    Attributes:
        boxes: N x 6 corners in the file's voxels: k0, j0, i0, k1, j1, i1, with exclusive ends.
        probabilities: N uncalibrated scores in [0, 1].
        grid: The mapping between the file and the working grid.
        voxels: The uint8 volume on that grid.
    """

    boxes: np.ndarray
    probabilities: np.ndarray
    grid: Grid
    voxels: np.ndarray

    @property
    def scored_boxes(self) -> Box3D:
        """The boxes with their probabilities."""
        low, high = np.hsplit(self.boxes, 2)
        return Box3D(low, high, self.probabilities)


class VolumeDetector:
    """Detects lesions in volumes: `VolumeDetector.load(run)(path)` returns `Detections`.

    Args:
        networks: Each stage's network, by name.
        steps: The steps that run.
        spacing: The working grid's mm per voxel: slice, depth, lateral.
        threshold: The probability from which a detection counts as found.
        device: A torch device, or None for a GPU if there is one.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        steps: PipelineSteps,
        spacing: Sequence[float],
        threshold: float = 0.0,
        device: str | None = None,
    ) -> None:
        self.steps = steps
        self.spacing = spacing
        self.threshold = threshold
        self.device = select_device(device)
        self.networks: dict[str, Any] = {name: network.eval() for name, network in networks.items()}
        for network in self.networks.values():
            getattr(network, "fuse", lambda: None)()
            to_channels_last(network.to(self.device))

    @classmethod
    def load(cls, run: str | Path, trust: bool = False, device: str | None = None) -> VolumeDetector:
        """Load a finished run.

        Args:
            run: The run's directory.
            trust: Whether to build networks from outside the known libraries, which can run any code.
            device: A torch device, or None for a GPU if there is one.
        """
        directory = RunDirectory(Path(run))
        card = read_card(directory.card, volumes=True)
        try:
            if not trust:
                check_trust(card["networks"], directory.card)
            networks = {name: instantiate_spec(spec) for name, spec in card["networks"].items()}
            for name, network in networks.items():
                load_weights(network, directory.get_stage(name))
            return cls(networks, PipelineSteps(**card["stages"]), card["spacing"], card["threshold"], device)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{directory.card}: is damaged ({error!r}). Copy the run directory again.") from error

    def write_card(self, directory: RunDirectory, specs: Mapping[str, Any]) -> None:
        """Write model.json, with the `specs` that build each stage's network."""
        card = {"stages": asdict(self.steps), "spacing": self.spacing, "threshold": self.threshold, "networks": specs}
        write_json(directory.card, {"format_version": FORMAT_VERSION, **card})

    def __call__(self, path: str | Path, spacing: Sequence[float] | None = None, axes: str = AXES) -> Detections:
        """Detect the lesions in one volume.

        Args:
            path: Its file, or its directory of DICOM slices.
            spacing: The mm per voxel along the file's i, j and k, which override its own.
            axes: The names of i, j and k. See `Grid`.
        """
        header = read_calibrated_header(Path(path).expanduser(), spacing, "Give it in mm, as --spacing 0.2x0.07x0.5.")
        grid = Grid(header, self.spacing, axes)
        voxels = grid.resample_voxels(read_voxels(header))
        grid_boxes = self.compute_detections(
            voxels, {name: self.detect_slice_boxes(name, voxels) for name in self.steps.detectors}
        )
        file_boxes = grid.to_file(grid_boxes)
        return Detections(file_boxes.edges, file_boxes.score, grid, voxels)

    @torch.inference_mode()
    def detect_slice_boxes(self, detector: str, voxels: np.ndarray) -> Box3D:
        """Return the boxes that the network called `detector` finds on the slices of a volume on the grid."""
        indices = np.flatnonzero(np.ptp(voxels, axis=(1, 2)) > BLANK_RANGE)
        batch_size, slice_boxes = max(PIXELS_PER_BATCH // voxels[0].size, 1), []
        for batch in (indices[start : start + batch_size] for start in range(0, len(indices), batch_size)):
            batch_boxes = self.networks[detector].detect_boxes(torch.from_numpy(voxels[batch, None]).to(self.device))
            slice_boxes += [item.translate(index * ONE_SLICE) for index, item in zip(batch, batch_boxes, strict=True)]
        boxes = Box3D.concatenate(slice_boxes).clip(voxels.shape)
        return boxes[(boxes.sides > 0).all(axis=1)]

    def propose_candidates(self, voxels: np.ndarray, slice_boxes: Mapping[str, Box3D], steps: PipelineSteps) -> Box3D:
        """Fuse and link each detector's `slice_boxes`. Return the best candidates, which may overlap."""
        boxes = fuse_boxes([slice_boxes[name] for name in steps.detectors], steps.fusion)
        linked = link_boxes(boxes) if steps.linking else extrude_boxes(boxes, self.spacing)
        return apply_nms(linked, suppress=False, max_count=max(MAX_DETECTIONS, voxels.size // VOXELS_PER_CANDIDATE))

    def compute_detections(
        self, voxels: np.ndarray, slice_boxes: Mapping[str, Box3D], steps: PipelineSteps | None = None
    ) -> Box3D:
        """Return boxes on the grid, scored by the geometric mean of the detectors' and the 3D network's scores.

        Args:
            voxels: The volume on the grid.
            slice_boxes: The result of `detect_slice_boxes` for each detector.
            steps: Overrides this detector's steps, for an ablation.
        """
        steps = steps or self.steps
        candidates = self.propose_candidates(voxels, slice_boxes, steps)
        scores = candidates.score
        if steps.classifier and len(candidates):
            batches = (
                candidates[start : start + CROPS_PER_BATCH] for start in range(0, len(candidates), CROPS_PER_BATCH)
            )
            scores = np.sqrt(scores * np.concatenate([self._classify_candidates(voxels, batch) for batch in batches]))
        # Rounded as in the tables, so that scoring those gives the same result. NMS comes last, so that a false
        # positive which the 3D network rejects cannot suppress a lesion beside it.
        return apply_nms(replace(candidates, score=scores.round(5)), steps.suppression)

    @torch.inference_mode()
    def _classify_candidates(self, voxels: np.ndarray, boxes: Box3D) -> np.ndarray:
        inputs = default_collate([crop_candidate(voxels, box, self.spacing) for box in boxes])
        return self.networks[CLASSIFIER](*(tensor.to(self.device) for tensor in inputs)).sigmoid().cpu().numpy()
