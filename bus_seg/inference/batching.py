"""Batching of a stream of images of several shapes, which preserves their order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bus_seg.core.prediction import PredictionRequest

LOOKAHEAD_BATCHES = 8
MAX_LOOKAHEAD_PIXELS = 200_000_000  # A request may hold its image at the original size.


@dataclass
class _Entry:
    item: Any
    outputs: Any = None

    @property
    def pixel_count(self) -> int:
        height, width = self.item.geometry.shape if isinstance(self.item, PredictionRequest) else (0, 0)
        return height * width


def map_in_batches[Item, Outputs](
    run_batch: Callable[[Sequence[PredictionRequest]], Sequence[Outputs]], items: Iterable[Item], batch_size: int
) -> Iterator[tuple[Item, Outputs | None]]:
    """Yield each item with its outputs, in the order of `items`.

    A batch consists of the first request that has no outputs yet and the next requests with the same input shape.

    Args:
        run_batch: Function that returns the outputs for each of up to `batch_size` requests of one shape.
        items: Requests. Items of any other type are passed through, with None for their outputs.
        batch_size: Maximum number of requests in a batch.
    """
    queue: deque[_Entry] = deque()
    pixel_count = 0

    def pop_first() -> tuple[Item, Outputs | None]:
        nonlocal pixel_count
        if isinstance(queue[0].item, PredictionRequest) and queue[0].outputs is None:
            pending = (entry for entry in queue if isinstance(entry.item, PredictionRequest) and entry.outputs is None)
            batch = [entry for entry in pending if entry.item.image.shape == queue[0].item.image.shape][:batch_size]
            for entry, outputs in zip(batch, run_batch([entry.item for entry in batch]), strict=True):
                entry.outputs = outputs
        first = queue.popleft()
        pixel_count -= first.pixel_count
        return first.item, first.outputs

    for item in items:
        queue.append(_Entry(item))
        pixel_count += queue[-1].pixel_count
        while len(queue) > LOOKAHEAD_BATCHES * (batch_size - 1) or pixel_count > MAX_LOOKAHEAD_PIXELS:
            yield pop_first()
    while queue:
        yield pop_first()
