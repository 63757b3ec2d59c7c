"""Loading of a run's module, and its execution with torch on any device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.decoding.sparse_head import MinScoreFunction, compute_score_cutoff, run_sparse_head
from bus_seg.inference.card import ModelCard
from bus_seg.inference.packed_convolution import pack_convolutions
from bus_seg.storage.migrations import load_module_pickle
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.utils.specs import check_trust, instantiate_spec

if TYPE_CHECKING:
    from bus_seg.modules.base import LesionModule

PICKLED_MODULE_SPEC = {"_target_": "a pickled module"}  # Stands for a network that a user built in Python.


class TorchRuntime:
    """Runs a module with torch. See `Runtime` for the interface.

    Args:
        module: A `LesionModule` or a `YoloInferenceModule`. It is modified in place, and cannot train afterwards.
        device: Torch device; by default a GPU if there is one.
        one_core_each: Whether to limit torch to one thread per call. It has no effect on a GPU.
    """

    def __init__(self, module: Any, device: str | None = None, one_core_each: bool = False) -> None:
        self.device = str(select_device(device))
        is_cpu = self.device == "cpu"
        self.one_core_each = one_core_each and is_cpu
        if self.one_core_each:
            torch.set_num_threads(1)
        self.module = module.to(self.device).eval()
        if is_cpu:
            pack_convolutions(self.module)
        staged = module.build_stages() if is_cpu else None
        stages = staged.get_stages() if staged else {}
        self.stages = {name: partial(_call_with_array, stage) for name, stage in stages.items()}
        self.max_batch_size: int | None = None  # Set once a batch has exceeded the device's memory.

    @torch.inference_mode()
    def __call__(
        self, images: np.ndarray, get_min_score: MinScoreFunction | None = None, sparse: bool = True
    ) -> list[np.ndarray]:
        """Return the outputs for B x 1 x H x W uint8 `images`. See `Runtime.__call__`."""
        if get_min_score and sparse and self.stages and len(images) == 1:
            return run_sparse_head(self.stages, images, get_min_score)
        with _disable_autotuning(self.device):
            outputs = self._forward(torch.tensor(images, device=self.device))
        if get_min_score:
            outputs[0] = _select_top_anchors(outputs[0], outputs[1].shape[1], get_min_score)
        return [output.cpu().numpy() for output in outputs]

    def _forward(self, images: Tensor) -> list[Tensor]:
        """Run the module, in smaller batches if the device runs out of memory."""
        while True:
            batch_size = min(self.max_batch_size or len(images), len(images))
            try:
                outputs = [self.module(batch) for batch in images.split(batch_size)]
                return list(outputs[0] if len(outputs) == 1 else map(torch.cat, zip(*outputs, strict=True)))
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
                self.max_batch_size = batch_size // 2


def _select_top_anchors(anchors: Tensor, coefficient_count: int, get_min_score: MinScoreFunction) -> Tensor:
    """Reduce B x C x N anchors, on their device and in their order, to as many as any image of the batch needs."""
    scores = anchors[:, 4:-coefficient_count].amax(dim=1)
    cutoffs = scores.new_tensor([compute_score_cutoff(best, get_min_score) for best in scores.amax(dim=1).tolist()])
    count = max(int((scores >= cutoffs[:, None]).sum(dim=1).max()), 1)
    indices = scores.topk(count, dim=1).indices.sort(dim=1).values
    return anchors.gather(2, indices[:, None].expand(-1, anchors.shape[1], -1))


@contextmanager
def _disable_autotuning(device: str) -> Iterator[None]:
    """Training enables cuDNN's autotuner, which takes seconds for each new input shape."""
    was_enabled = device.startswith("cuda") and torch.backends.cudnn.benchmark
    if was_enabled:
        torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        if was_enabled:
            torch.backends.cudnn.benchmark = True


def _call_with_array(stage: Callable[[Tensor], Sequence[Tensor]], maps: np.ndarray) -> list[np.ndarray]:
    return [output.numpy() for output in stage(torch.from_numpy(maps))]


def select_device(device: str | None = None) -> torch.device:
    """Return `device`, or by default a GPU if there is one and otherwise the CPU."""
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def load_module(run: RunDirectory, card: ModelCard, trust: bool = False) -> LesionModule:
    """Build a run's module for inference and load its weights.

    Args:
        run: Directory with the weights.
        card: Card with the module's spec.
        trust: Whether the spec may name code outside the known model libraries, or a pickle.
    """
    if not trust:
        check_trust(card.module, run.card)
    if card.module == PICKLED_MODULE_SPEC:
        module = load_module_pickle(run.pickle)
    else:
        module = instantiate_spec(card.module, classes=card.classes)
    return _prepare_for_inference(module, run)


def load_inference_module(run: RunDirectory, card: ModelCard, trust: bool = False) -> Any:
    """Return the result of `load_module`, or a `YoloInferenceModule`, which loads faster, where that can replace it."""
    if not card.has_sparse_head:
        return load_module(run, card, trust)
    from bus_seg.inference.yolo_module import YoloInferenceModule

    if not trust:
        check_trust(card.module, run.card)
    return _prepare_for_inference(YoloInferenceModule(instantiate_spec(card.module["network"])), run)


def _prepare_for_inference(module: Any, run: RunDirectory) -> Any:
    load_weights(module.inference_network, run)
    getattr(module.inference_network, "fuse", lambda: None)()
    return module.to(memory_format=torch.channels_last)


def load_weights(network: nn.Module, run: RunDirectory) -> nn.Module:
    """Load the weights of `run` into `network`, strictly, and return the network."""
    try:
        network.load_state_dict(load_file(run.weights))
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        reason = get_first_line(error)
        raise InputError(f"{run.weights}: cannot be loaded ({reason}). Copy the directory again.") from error
    return network
