"""Logging configuration for training processes."""

import logging
import warnings

from pytorch_lightning.utilities.warnings import PossibleUserWarning

from bus_seg.utils.progress import log_to_terminal


def configure_logging() -> None:
    """Print this package's messages, and only the errors of libraries. Every new process must call it."""
    log_to_terminal()
    for name in ("pytorch_lightning", "lightning_fabric", "huggingface_hub", "timm"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module=r"pytorch_lightning\.utilities\._pytree")
