"""Checkpointing before a SLURM job is requeued."""

import logging
import os
import signal
import threading
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

# submitit sends its signal 120 s before the time limit (`signal_delay_s`), and the requeue must fit in that time.
GRACE_SECONDS = 60

log = logging.getLogger(__name__)


class DeferRequeue(Callback):
    """Delays submitit's SIGUSR2 handler, which requeues the job and exits, until the epoch's checkpoint is written.

    If the epoch does not end within `GRACE_SECONDS`, the job is requeued from its previous checkpoint. The callback
    does nothing in a process without such a handler, which includes the processes of DDP.
    """

    def __init__(self) -> None:
        self._requeue_handler: Any = None
        self._timer: threading.Timer | None = None
        self._is_epoch_complete = False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Replace the signal handler, before DataLoader workers are forked and inherit it."""
        if os.name != "posix" or threading.current_thread() is not threading.main_thread():
            return
        if callable(handler := signal.getsignal(signal.SIGUSR2)):
            self._requeue_handler, process_id = handler, os.getpid()
            # SLURM signals every process of the job, and a worker must not requeue it.
            signal.signal(signal.SIGUSR2, lambda *_: self._defer(trainer) if os.getpid() == process_id else None)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Note that a checkpoint follows: Lightning calls checkpoint callbacks after all others."""
        self._is_epoch_complete = self._timer is not None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Requeue if the requested checkpoint has been written."""
        if self._is_epoch_complete:
            self._requeue()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Restore the signal handler, and requeue if the signal arrived during the last epoch."""
        if self._timer:
            self._requeue()
        elif self._requeue_handler:
            signal.signal(signal.SIGUSR2, self._requeue_handler)

    def _defer(self, trainer: Trainer) -> None:
        if self._timer:
            self._requeue()
            return
        log.info("  The time limit is near: writing a checkpoint at the end of this epoch.")
        for callback in trainer.checkpoint_callbacks:
            callback.interval_seconds = 0  # type: ignore[attr-defined]
        self._timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), signal.SIGUSR2))
        self._timer.daemon = True
        self._timer.start()

    def _requeue(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._is_epoch_complete = None, False
        signal.signal(signal.SIGUSR2, self._requeue_handler)
        self._requeue_handler(signal.SIGUSR2, None)
