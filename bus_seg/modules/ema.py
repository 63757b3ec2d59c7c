"""The training of any network: its step, optimiser and schedule, and an exponential moving average of its weights."""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from bus_seg.modules.compilation import CompiledStep
from bus_seg.modules.schedule import Schedule
from bus_seg.modules.tensors import to_channels_last

OptimizerFactory = Callable[..., torch.optim.Optimizer]
Scheduler = Schedule | Callable[[torch.optim.Optimizer], Any]


class EmaModule(LightningModule):
    """Trains a network by the subclass's `compute_step`. Set `compiled` before fitting to compile that method.

    Args:
        network: The network to train.
        optimizer: Builds an optimiser from parameters, as `partial(torch.optim.SGD, lr=0.01)` does. By default AdamW.
        scheduler: A `Schedule`, or a callable that builds a torch scheduler, stepped each epoch, from an optimiser.
        ema_decay: Above 0, an exponential moving average of the weights validates and predicts.
        ema_warmup: The optimiser steps over which that decay rises from 0.
    """

    compiled = False
    monitor = "val/dice"
    _compiled_step: CompiledStep | None = None
    _owns_gradients = False

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerFactory | None = None,
        scheduler: Scheduler | None = None,
        ema_decay: float = 0.0,
        ema_warmup: float = 200,
    ) -> None:
        super().__init__()
        self.network = to_channels_last(network)
        self.ema_network = deepcopy(network).requires_grad_(False).eval() if ema_decay else None
        self.optimizer, self.scheduler = optimizer or None, scheduler or None
        self.ema_decay, self.ema_warmup = ema_decay, ema_warmup
        ForkingPickler.register(type(self), _reduce_by_value)

    @property
    def inference_network(self) -> Any:
        """The network that validates and predicts."""
        return self.network if self.ema_network is None else self.ema_network

    def compute_step(self, batch: Any) -> Any:
        """Return the loss of `batch`, and any further tensors, without side effects."""
        raise NotImplementedError

    def run_step(self, batch: Any) -> Any:
        """Return `compute_step(batch)`, through the compiler if `compiled` is set."""
        return (self._compiled_step or self.compute_step)(batch)

    def train(self, mode: bool = True) -> Any:
        """Set the training `mode` of all but the moving average."""
        super().train(mode)
        if self.ema_network is not None:
            self.ema_network.eval()
        return self

    def configure_optimizers(self) -> Any:
        """Build the optimiser, with each group's peak learning rate as `full_lr`, and any torch scheduler."""
        optimizer = self.build_optimizer()
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] = group["lr"] * group.pop("lr_multiplier")
        if self.scheduler is None or isinstance(self.scheduler, Schedule):
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self.scheduler(optimizer), "monitor": self.monitor},
        }

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Return an optimiser over the groups of `build_parameter_groups`."""
        return self.build_fused_optimizer(self.optimizer, build_parameter_groups(self.network, {}))

    def build_fused_optimizer(
        self, factory: OptimizerFactory | None, groups: list[dict[str, Any]]
    ) -> torch.optim.Optimizer:
        """Call `factory`, by default AdamW's, on `groups`. Adam is fused, which saves launches and a Python loop."""
        optimizer: Any = (factory or partial(torch.optim.AdamW, lr=1e-3))(groups)
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.defaults["foreach"]
        # A fused step unscales float16 gradients itself, too late for clipping.
        if is_adam and self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed":
            fused_groups = [{**group, "fused": True} for group in optimizer.param_groups]
            return type(optimizer)(fused_groups, optimizer.defaults["lr"], fused=True)
        return optimizer

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip gradients. Lightning's own method refuses a fused optimiser in bfloat16, which scales no gradient."""
        if gradient_clip_val:
            clip: Any = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
            clip(self._trained_parameters, gradient_clip_val)

    def on_train_start(self) -> None:
        """Prepare the step. It happens here because DDP pickles the module before."""
        # Listed once, since traversing a small network takes as long as averaging it.
        self._trained_parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        if self.ema_network is not None:
            self._ema_tensors = _list_float_tensors(self.ema_network), _list_float_tensors(self.network)
        if self.compiled:
            use_cuda_graphs = self.device.type == "cuda" and self.trainer.world_size == 1
            self._compiled_step = CompiledStep(self.compute_step, use_cuda_graphs)

    def on_train_end(self) -> None:
        """Drop the compiled step, which cannot be pickled."""
        self._compiled_step = None

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Set the learning rates, unless a torch scheduler does."""
        groups = self.trainer.optimizers[0].param_groups
        if not self.trainer.lr_scheduler_configs:
            factor = self.compute_lr_factor(batch_idx)
            for group in groups:
                group["lr"] = group["full_lr"] * factor if "full_lr" in group else group["lr"]
        self._learning_rate = max(group["lr"] for group in groups)

    def compute_lr_factor(self, batch_idx: int) -> float:
        """Return the fraction of the peak learning rate for the batch `batch_idx` of the current epoch."""
        trainer, schedule = self.trainer, self.scheduler if isinstance(self.scheduler, Schedule) else Schedule()
        step_limit = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
        if math.isinf(trainer.num_training_batches):
            return schedule.compute_lr_factor(self.global_step * trainer.accumulate_grad_batches, step_limit)
        epoch_limit = (trainer.max_epochs or 0) * trainer.num_training_batches
        step = int(self.current_epoch * trainer.num_training_batches) + batch_idx
        return schedule.compute_lr_factor(step, min(step_limit, epoch_limit) if epoch_limit > 0 else step_limit)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """Reset the gradients, keeping their memory where they accumulate over CUDA graph replays."""
        is_replayed = self._compiled_step is not None and self._compiled_step.use_cuda_graphs
        keeps_memory = is_replayed and self.trainer.accumulate_grad_batches > 1
        if keeps_memory and not self._owns_gradients:
            # A missing gradient would adopt the graph's output buffer, which the next replay overwrites.
            for parameter in self._trained_parameters:
                parameter.grad = torch.empty_like(parameter)
        self._owns_gradients = keeps_memory
        optimizer.zero_grad(set_to_none=not keeps_memory)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Step the optimiser, and update the moving average."""
        super().optimizer_step(*args, **kwargs)
        if self.ema_network is not None:
            decay = self.ema_decay * (1 - math.exp(-(self.global_step + 1) / self.ema_warmup))
            with torch.no_grad():
                torch._foreach_lerp_(*self._ema_tensors, 1 - decay)

    def on_train_epoch_end(self) -> None:
        """Log the highest learning rate of the epoch's last step."""
        self.log("train/lr", self._learning_rate, sync_dist=True)

    def log_loss(self, loss: Tensor, batch_size: int, stage: str = "train") -> None:
        """Add `loss`, a mean over `batch_size` images, to the epoch's mean under `stage`/loss."""
        self.log(f"{stage}/loss", loss.detach(), on_step=False, on_epoch=True, batch_size=batch_size, sync_dist=True)


def build_parameter_groups(
    network: nn.Module, lr_multipliers: Mapping[Any, float], **kernel_options: Any
) -> list[dict[str, Any]]:
    """Group trainable parameters by learning rate multiplier, and into kernels and the rest.

    Args:
        network: The network to train.
        lr_multipliers: By parameter. The default is 1.
        **kernel_options: Optimiser options for kernels. Biases and normalisation parameters get no weight decay.
    """
    groups = defaultdict(list)
    for parameter in network.parameters():
        if parameter.requires_grad:
            groups[lr_multipliers.get(parameter, 1.0), parameter.ndim > 1].append(parameter)
    return [
        {"params": parameters, "lr_multiplier": multiplier, **(kernel_options if is_kernel else {"weight_decay": 0.0})}
        for (multiplier, is_kernel), parameters in groups.items()
    ]


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]


def _reduce_by_value(module: EmaModule) -> tuple[Any, ...]:
    """Send a module to a DDP process as bytes. torch would open a file for each tensor, past the usual limit."""
    return pickle.loads, (pickle.dumps(module),)
