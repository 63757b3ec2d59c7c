"""Prediction of dataset samples, through a protocol that `inference.predictor.Predictor` implements."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import Prediction, PredictionRequest
from bus_seg.datasets.samples import Sample
from bus_seg.decoding.decoder import MAX_DETECTIONS, Decoder
from bus_seg.transforms.preprocess import Preprocess
from bus_seg.utils.progress import track_progress

if TYPE_CHECKING:
    from bus_seg.data.cache import ImageCache


class ModelDescription(Protocol):
    """Describes a model's input and output. See `ModelCard` for the members."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names."""

    @property
    def preprocess(self) -> Preprocess:
        """The transform from an image to the network input."""

    @property
    def decoder(self) -> Decoder:
        """The transform from the network outputs to a prediction."""

    @property
    def has_malignancy(self) -> bool:
        """Whether predictions have a malignancy."""


class StreamPredictor(Protocol):
    """Predicts a stream of images. See `Predictor` for the members."""

    @property
    def card(self) -> ModelDescription:
        """The description of the model."""

    @property
    def device(self) -> str:
        """The torch name of the device that runs the network."""

    def predict_stream[Item, Result](
        self, items: Iterable[Item], prepare: Callable[[Item], PredictionRequest[Result]]
    ) -> Iterable[Result]:
        """Yield one result for each item, in order."""


class InputLoader:
    """Loads a sample's network input from `cache` if it is there, and otherwise from its file.

    Args:
        preprocess: Transform of the model that receives the inputs.
        cache: Cache of preprocessed images. It is ignored if it was built with another transform.
    """

    def __init__(self, preprocess: Preprocess, cache: ImageCache | None = None) -> None:
        self.preprocess, self.cache = preprocess, cache
        cached_samples = cache.samples if cache is not None and cache.preprocess == preprocess else ()
        self.indices = {sample.digest: index for index, sample in enumerate(cached_samples) if sample.case.is_annotated}

    def __call__(self, sample: Sample) -> tuple[np.ndarray, Geometry]:
        """Return the padded uint8 network input of `sample`, and its geometry."""
        if self.cache is None or (index := self.indices.get(sample.digest)) is None:
            return self.preprocess(sample.image())
        return self.cache.get_image(index), self.cache.geometries[index]


def map_predictions[Result](
    predictor: StreamPredictor,
    samples: Sequence[Sample],
    function: Callable[[Sample, Prediction], Result],
    cache: ImageCache | None = None,
    include_rejected: bool = False,
) -> list[Result]:
    """Return `function(sample, prediction)` for each sample. Worker threads call `function`.

    Args:
        predictor: Model to apply.
        samples: Samples to predict.
        function: Thread-safe function to apply to each prediction.
        cache: See `InputLoader`.
        include_rejected: Whether to decode the rejected candidates that average precision and threshold curves
            need. For a normal image, both need only the best candidate.
    """
    load_input = InputLoader(predictor.card.preprocess, cache)

    def prepare(sample: Sample) -> PredictionRequest[Result]:
        max_rejected = (MAX_DETECTIONS if sample.has_lesion else 1) if include_rejected else 0
        return PredictionRequest(*load_input(sample), partial(function, sample), max_rejected)

    return list(track_progress(predictor.predict_stream(samples, prepare), "Scoring", len(samples)))
