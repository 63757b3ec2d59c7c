"""Weights & Biases tracking. Only settings and scores are sent, unless the user asks for cases."""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from bus_seg.core.errors import get_first_line
from bus_seg.datasets.pseudonyms import to_shareable_id
from bus_seg.datasets.samples import Sample
from bus_seg.io.masks import read_saved_mask
from bus_seg.io.overlays import draw_contours
from bus_seg.io.tables import read_result_table
from bus_seg.storage.files import read_json, write_text
from bus_seg.storage.run_directory import RunDirectory, read_versioned_json
from bus_seg.training.tracking import Tracker

CONFIG_KEYS = ("experiment", "model", "variant", "overrides", "seed", "fold", "recipe", "starting_weights", "settings")
INIT_TIMEOUT_SECONDS = 30  # W&B's default is 90, which every job would wait on a node without internet
# File names can identify patients, and the console, the command line and the program's path contain them.
PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,  # system metrics carry the real host name, whatever `host` is
    "x_save_requirements": False,
    **dict.fromkeys(("host", "program", "program_relpath", "program_abspath"), "bus-seg"),
}

log = logging.getLogger(__name__)


@dataclass
class WandbTracker(Tracker):
    """Sends each job to Weights & Biases as one run.

    Args:
        project: W&B project.
        entity: W&B user or team, or None for the account's default.
        offline: Whether to write runs only to the run directory, for `wandb sync`.
        upload_cases: Whether to upload the per-case table, which is patient data.
        upload_overlays: Number of scored images to upload with their contours, which are patient data.
    """

    project: str = "bus_seg"
    entity: str | None = None
    offline: bool = False
    upload_cases: bool = False
    upload_overlays: int = 0

    @contextmanager
    def track(self, run_directory: RunDirectory) -> Iterator[None]:
        """Start or resume the W&B run of `run_directory`, and finish it with the block's exit state."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self.run_directory = run_directory
        self.run = self._start_run(read_versioned_json(run_directory.job))
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            self.run.finish(exit_code)

    def create_logger(self, prefix: str = "") -> WandbLogger:
        """Return a logger that writes to the job's W&B run, with `prefix` before each metric name."""
        return WandbLogger(experiment=self.run, prefix=prefix)

    def log_metrics(self, values: Mapping[str, float | None]) -> None:
        """Log the final `values` that are not None."""
        self.run.log({name: value for name, value in values.items() if value is not None})

    def log_results(self, summary: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        """Log as `Tracker.log_results` does, and upload the cases and overlays that the user asked for."""
        super().log_results(summary, samples)
        if self.upload_cases and summary["datasets"]:
            self.run.log({"cases": _build_case_table(self.run_directory, samples)})
        if self.upload_overlays and summary["datasets"]:
            self.run.log({"overlays": list(_generate_overlays(self.run_directory, samples, self.upload_overlays))})

    def _start_run(self, job: Mapping[str, Any]) -> Any:
        """Try the run's id, then a new id if W&B may have deleted the run, and then offline mode."""
        wandb_directory = self.run_directory.path / "wandb"
        id_file = wandb_directory / "run_id.txt"  # the id that replaced job.json's
        run_id = id_file.read_text(encoding="utf-8") if id_file.exists() else job["run_id"]
        mode = self._select_mode()
        candidate_ids = [run_id, uuid.uuid4().hex[:16]] if wandb_directory.exists() else [run_id]
        for candidate_id in candidate_ids if mode != "offline" else ():
            try:
                run = self._init_run(job, candidate_id, mode)
            except Exception as error:  # W&B raises its own errors, and those of sockets and of its service
                log.warning("  W&B could not start run %s: %s", candidate_id, get_first_line(error))
                continue
            if candidate_id != run_id:
                write_text(id_file, candidate_id)
                log.warning("  Continuing as the new W&B run %s.", candidate_id)
            return run
        if mode != "offline":
            log.warning("  Continuing offline. Upload the run later with `wandb sync`.")
        return self._init_run(job, run_id, "offline")

    def _init_run(self, job: Mapping[str, Any], run_id: str, mode: Any) -> Any:
        import wandb

        fold = f"-fold{job['fold']}" if job["settings"]["split"].get("folds") else ""
        timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or INIT_TIMEOUT_SECONDS)
        return wandb.init(
            project=self.project,
            entity=self.entity,
            id=run_id,
            name=f"{job['variant']}/{job['trained_on']}/seed{job['seed']}{fold}",
            group=job["experiment"],
            config={"dataset": job["trained_on"], **{key: job[key] for key in CONFIG_KEYS}},
            dir=self.run_directory.path,
            mode=mode,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(silent=True, init_timeout=timeout, **PRIVACY_SETTINGS),
        )

    def _select_mode(self) -> str:
        import wandb

        if self.offline:
            return "offline"
        if mode := os.environ.get("WANDB_MODE"):
            return mode
        if wandb.login(prompt=False, verify=False):
            return "online"
        log.warning("No W&B account is logged in, so runs are kept offline. Upload them later with `wandb sync`.")
        return "offline"


def _build_case_table(run_directory: RunDirectory, samples: Mapping[str, Sample]) -> Any:
    """Return cases.csv as a W&B table, with a keyed hash for each id or group name that may identify a patient."""
    import pandas as pd
    import wandb

    cases = {key: sample.case for key, sample in samples.items()}
    table = pd.read_csv(run_directory.cases, dtype={"id": str, "dataset": str, "group": str})
    table["id"] = [to_shareable_id(row.id, cases.get(f"{row.dataset}/{row.id}")) for row in table.itertuples()]
    table["group"] = [to_shareable_id(name, cases.get(name)) for name in table["group"]]
    return wandb.Table(dataframe=table)


def _generate_overlays(run_directory: RunDirectory, samples: Mapping[str, Sample], count: int) -> Iterator[Any]:
    import wandb

    class_count = len(read_json(run_directory.summary)["classes"])
    for row in read_result_table(run_directory.cases, ()).head(count).itertuples():
        if not (sample := samples.get(f"{row.dataset}/{row.id}")):  # a dataset that only an earlier command named
            continue
        prediction = read_saved_mask(run_directory.masks, sample.case.key, class_count)
        overlay = draw_contours(sample.image(), prediction, sample.decode_ground_truth().regions)
        yield wandb.Image(overlay, caption=to_shareable_id(sample.case.id, sample.case))
