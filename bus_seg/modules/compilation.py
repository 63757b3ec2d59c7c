"""Compilation of a training step, with a fallback to eager execution."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from bus_seg.core.errors import get_first_line

MAX_COMPILED_VARIANTS = 64  # torch's 8 would leave the later models of a sweep uncompiled

log = logging.getLogger(__name__)


class CompiledStep:
    """Calls `function` through `torch.compile`, and eagerly from the first call that fails to compile.

    Compiled code is cached by the function's code and the shapes of its inputs, so further seeds reuse it.

    Args:
        function: Computes a loss from a batch.
        use_cuda_graphs: Replay the forward and the backward pass as CUDA graphs. Each call then overwrites the
            outputs of the previous one.
    """

    def __init__(self, function: Callable[[Any], Any], use_cuda_graphs: bool) -> None:
        self.function, self.use_cuda_graphs = function, use_cuda_graphs
        mode = "reduce-overhead" if use_cuda_graphs else None
        self.compiled: Callable[[Any], Any] | None = torch.compile(function, mode=mode, dynamic=False)

    def __call__(self, batch: Any) -> Any:
        """Return `function(batch)`."""
        if self.compiled is None:
            return self.function(batch)
        if self.use_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            # The backward pass is compiled now too, so that its failure is caught here.
            with (
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_VARIANTS),
            ):
                return self.compiled(batch)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("compile=true failed (%s), so training continues eagerly.", get_first_line(error))
            self.compiled, self.use_cuda_graphs = None, False
            return self.function(batch)
