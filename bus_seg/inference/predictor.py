"""The `Predictor`, which applies a trained model to single images or to a stream of images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import Prediction, PredictionRequest
from bus_seg.decoding.sparse_head import MinScoreFunction
from bus_seg.inference.batching import map_in_batches
from bus_seg.inference.card import ModelCard
from bus_seg.inference.ensemble import decode_ensemble, get_voting_decoder, merge_cards
from bus_seg.inference.onnx_cache import MIN_IMAGE_COUNT, load_converted_runtime
from bus_seg.inference.onnx_runtime import OnnxRuntime, list_installed_engines
from bus_seg.inference.runs import find_members
from bus_seg.io.images import pil_to_grayscale, to_grayscale
from bus_seg.io.scans import open_scan, read_single_frame
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.utils.progress import get_compute_thread_count, map_in_threads

GPU_BATCH_PIXELS = 8 * 512 * 512  # Enough that kernel launches cost less than reading and decoding the images.
MAX_BATCH_SIZE = 32

MemberOutputs = list[list[np.ndarray]]  # For one image, the network outputs of each ensemble member.


class Runtime(Protocol):
    """Runs a network. `TorchRuntime` and `OnnxRuntime` implement it."""

    @property
    def device(self) -> str:
        """The torch name of the device that runs the network."""

    @property
    def one_core_each(self) -> bool:
        """Whether each call uses one CPU core, so that several threads should call concurrently."""

    def __call__(
        self, images: np.ndarray, get_min_score: MinScoreFunction | None = None, sparse: bool = True
    ) -> Sequence[np.ndarray]:
        """Return the outputs that a `Decoder` reads, each with a batch axis.

        Args:
            images: B x 1 x H x W uint8 network inputs.
            get_min_score: For YOLO only. Anchors under `get_min_score(best score of the image)` may be omitted.
            sparse: Whether few anchors are expected, so that `run_sparse_head` saves time.
        """


class Predictor:
    """Applies a trained model: `Predictor.load(run)(path_or_array)` returns a `Prediction` at the image's size.

    Args:
        card: Card of the model or ensemble.
        runtimes: One runtime for each ensemble member.
        batch_size: Number of images per network call in `predict_stream`. By default it is 1 on a CPU, and
            otherwise follows from the input size.
    """

    def __init__(self, card: ModelCard, *runtimes: Runtime, batch_size: int | None = None) -> None:
        self.card, self.runtimes = card, runtimes
        gpu_batch_size = min(max(GPU_BATCH_PIXELS // card.preprocess.size**2, 1), MAX_BATCH_SIZE)
        self.batch_size = batch_size or (1 if self.device == "cpu" else gpu_batch_size)

    @classmethod
    def load(
        cls,
        run: str | Path,
        trust: bool = False,
        device: str | None = None,
        runtime: str | None = None,
        confidence: float | None = None,
        one_core_each: bool = False,
        image_count: int = 0,
    ) -> Predictor:
        """Load a trained model.

        Args:
            run: A run, an export, or a directory with the seeds or folds of one recipe, which form an ensemble.
            trust: Whether the run may name code outside the known model libraries.
            device: Torch device for a run; by default a GPU if there is one. An export runs on the CPU.
            runtime: `openvino` or `onnxruntime`, for an export; by default the fastest when it was exported.
            confidence: Score threshold in [0, 1] that replaces the run's own.
            one_core_each: Whether each call uses one CPU core. `predict_files` is faster so, since it then runs
                one call on each core.
            image_count: Expected number of images. From `MIN_IMAGE_COUNT`, a YOLO run on a CPU is converted to ONNX.
        """
        if confidence is not None and not 0 <= confidence <= 1:
            raise InputError(f"confidence must be in [0, 1], got {confidence}.")
        members = find_members(run)
        cards = [ModelCard.read(member.card) for member in members]
        may_convert = image_count >= MIN_IMAGE_COUNT and len(members) == 1 and not runtime
        converted = load_converted_runtime(members[0], cards[0], trust, device, one_core_each) if may_convert else None
        runtimes = [
            converted or _load_runtime(member, card, trust, device, runtime, one_core_each)
            for member, card in zip(members, cards, strict=True)
        ]
        card = merge_cards(cards)
        if confidence is not None:
            card = replace(card, decoder=replace(card.decoder, score_threshold=confidence))
        return cls(card, *runtimes)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their numbers from 1."""
        return self.card.classes

    @property
    def device(self) -> str:
        """The torch name of the device that runs the network."""
        return self.runtimes[0].device

    def __call__(self, image: str | Path | np.ndarray | Image) -> Prediction:
        """Predict one image, given as a path, a Pillow image, or an H x W or H x W x RGB(A) array."""
        if isinstance(image, str | Path):
            grayscale = read_single_frame(Path(image).expanduser())[0]
        else:
            grayscale = pil_to_grayscale(image) if isinstance(image, Image) else to_grayscale(np.asarray(image))
        return self.predict_preprocessed(*self.card.preprocess(grayscale))

    def frames(self, path: str | Path) -> Iterator[Prediction]:
        """Yield a prediction for each frame of a cine loop or a video, reading one frame at a time."""
        return map(self, open_scan(Path(path).expanduser()).frames)

    def predict_preprocessed(self, image: np.ndarray, geometry: Geometry, max_rejected: int = 0) -> Prediction:
        """Predict one image from the result of `card.preprocess`. See `Decoder.__call__` for `max_rejected`."""
        (outputs,) = self._run_networks(image[None, None], max_rejected > 0)
        return decode_ensemble(self.card, outputs, geometry, max_rejected)

    def predict_stream[Item, Result](
        self, items: Iterable[Item], prepare: Callable[[Item], PredictionRequest[Result] | Result]
    ) -> Iterable[Result]:
        """Yield one result for each item, in order, holding a bounded number of images in memory.

        Worker threads run `prepare`, the decoder and each request's `postprocess`. The calling thread runs the
        network on batches, unless each worker runs it on its own core.

        Args:
            items: Descriptions of the images, such as paths or samples.
            prepare: Function that reads and preprocesses an item. For an item that needs no prediction, it returns
                the result itself.
        """

        def process(item: Item) -> Result:
            request = prepare(item)
            if not isinstance(request, PredictionRequest):
                return request
            return request.postprocess(self.predict_preprocessed(request.image, request.geometry, request.max_rejected))

        def finish(pair: tuple[Any, Any]) -> Result:
            request, outputs = pair
            if not isinstance(request, PredictionRequest):
                return request
            return request.postprocess(decode_ensemble(self.card, outputs, request.geometry, request.max_rejected))

        if self.runtimes[0].one_core_each and self.batch_size == 1:
            return map_in_threads(process, items, max_workers=get_compute_thread_count())
        return map_in_threads(finish, map_in_batches(self._run_batch, map_in_threads(prepare, items), self.batch_size))

    def _run_batch(self, requests: Sequence[PredictionRequest]) -> list[MemberOutputs]:
        # Repeating the last image keeps the batch size fixed, since cuDNN builds new plans for each input shape.
        images = [request.image for request in requests]
        images += images[-1:] * (self.batch_size - len(requests))
        outputs = self._run_networks(np.stack(images)[:, None], any(request.max_rejected for request in requests))
        return outputs[: len(requests)]

    def _run_networks(self, images: np.ndarray, rejected: bool) -> list[MemberOutputs]:
        is_ensemble = len(self.runtimes) > 1
        decoder = get_voting_decoder(self.card.decoder) if is_ensemble else self.card.decoder
        get_min_score = partial(decoder.get_min_score, rejected=rejected) if decoder.kind == "instance" else None
        # Low-scoring anchors lie all over the image, so a sparse head would save nothing.
        batches = [runtime(images, get_min_score, sparse=not (rejected or is_ensemble)) for runtime in self.runtimes]
        return [[[output[index] for output in outputs] for outputs in batches] for index in range(len(images))]


def _load_runtime(
    run: RunDirectory, card: ModelCard, trust: bool, device: str | None, engine: str | None, one_core_each: bool
) -> Runtime:
    if card.export:
        verified = list(card.export.get("runtimes", ()))
        usable = [name for name in verified if name in list_installed_engines()]
        if not usable or engine not in (None, *usable):
            raise InputError(f"{run.path}: runtime must be one of {verified} and installed, got {engine!r}.")
        return OnnxRuntime(run.onnx, engine or usable[0], card.export.get("precision", "float32"), one_core_each)
    if engine:
        raise InputError(f"{run.path}: runtime={engine!r} needs an export, got a run. See `bus-seg export`.")
    from bus_seg.inference.torch_runtime import TorchRuntime, load_inference_module  # Exports need no torch.

    return TorchRuntime(load_inference_module(run, card, trust), device, one_core_each)
