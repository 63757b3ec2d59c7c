"""Loggers. The W&B client is real and offline; where a test needs a server, `wandb.init` is mocked."""

import json
import socket
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from bus_seg.training import dashboard
from tests.support import (
    TINY,
    get_cli_error,
    make_box_mask,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_uclm,
)

BLOCK_SIZE, FILE_HEADER_SIZE, CHUNK_HEADER_SIZE = 32768, 7, 7
SCORING_CRASH = mock.patch("bus_seg.evaluation.results.score_case", side_effect=RuntimeError("crash"))


@pytest.fixture
def command(phantoms, tmp_path, monkeypatch):
    """Training with `logger=wandb`, without an account and without asking for offline mode."""
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    data = ["dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=2"]
    yield ["train", *TINY, *data, "logger=wandb", "name=study", f"out={tmp_path / 'runs'}"]
    wandb.teardown()


def read_records(path):
    """Return the records of a .wandb file by type. It is a LevelDB log, where a chunk of type 1 or 4 ends a record."""
    data, offset, payload, records = path.read_bytes(), FILE_HEADER_SIZE, b"", defaultdict(list)
    while offset + CHUNK_HEADER_SIZE <= len(data):
        if BLOCK_SIZE - offset % BLOCK_SIZE < CHUNK_HEADER_SIZE:
            offset += BLOCK_SIZE - offset % BLOCK_SIZE
            continue
        length, chunk_type = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        offset += CHUNK_HEADER_SIZE + length
        payload += data[offset - length : offset]
        if chunk_type in (1, 4):
            record, payload = Record.FromString(payload), b""
            records[record.WhichOneof("record_type")].append(getattr(record, record.WhichOneof("record_type")))
    return records


def group_values(items):
    values = defaultdict(list)
    for item in items:
        values[item.key or ".".join(item.nested_key)].append(json.loads(item.value_json))
    return values


def read_config_and_history(log_file):
    records = read_records(log_file)
    history_items = (item for record in records["history"] for item in record.item)
    return group_values(records["run"][0].config.update), group_values(history_items)


def list_log_files(run):
    return sorted(run.glob("wandb/offline-run-*/*.wandb"))


def read_uploaded_bytes(log_file):
    """Return all that `wandb sync` would send."""
    return b"".join(path.read_bytes() for path in (log_file, *log_file.parent.glob("files/**/*.*")))


def test_each_job_is_a_run_with_curves_and_scores_and_no_private_data(
    command, phantoms, other_scanner, tmp_path, monkeypatch
):
    host_name = socket.gethostname()
    monkeypatch.setenv("WANDB_X_STATS_SAMPLING_INTERVAL", "0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "radiology-workstation-7")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "smith/train.py"), raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    run_cli(*command, "loss=dice,hybrid", f"external=['{other_scanner}']")
    run_ids = set()
    for loss in ("dice", "hybrid"):
        run = tmp_path / f"runs/study/unet/folder/seed0-loss={loss}"
        (log_file,) = list_log_files(run)
        records, summary = read_records(log_file), read_summary(run)
        config, history = read_config_and_history(log_file)
        run_ids.add(records["run"][0].run_id)
        assert records["run"][0].run_group == "study"
        assert records["run"][0].display_name == f"unet (loss={loss})/folder/seed0"
        assert [config[key] for key in ("model", "dataset", "seed")] == [["unet"], ["folder"], [0]]
        assert config["variant"] == [f"unet (loss={loss})"]
        assert history["val/dice"] == pytest.approx(read_csv(run / "history.csv")["val_dice"].tolist())
        assert (history["test/dice"], history["test/iou"]) == ([summary["dice"]], [summary["iou"]])
        assert history["test/mean_iou"] == [summary["pooled"]["mean_iou"]]
        assert history["test/weighted_iou"] == [summary["pooled"]["weighted_iou"]]
        assert history[f"test/hd95_{summary['unit']}"] == [summary["hd95"]]
        assert history["external/other/dice"] == [summary["datasets"]["other"]["dice"]]
        assert records["exit"][0].exit_code == 0
        private_texts = ["radiology-workstation-7", "smith", phantoms, tmp_path, Path.cwd(), sys.prefix]
        private_texts.append(chr(len(host_name)) + host_name)  # as a whole protobuf string, from W&B's service
        private_texts += read_csv(run / "split.csv")["id"].tolist()
        uploaded = read_uploaded_bytes(log_file)
        assert [text for text in private_texts if str(text).encode() in uploaded] == []
        assert not (log_file.parent / "files/media").exists()
    assert len(run_ids) == 2


def test_resumed_job_continues_its_crashed_run_and_uploads_no_patient_id(command, tmp_path):
    for index in range(8):
        save_image(tmp_path / f"data/images/patient{7310 + index}_left.png", make_speckle(index))
        save_image(tmp_path / f"data/masks/patient{7310 + index}_left.png", make_box_mask())
    command = [*command, f"dataset.root={tmp_path / 'data'}"]
    with SCORING_CRASH:
        get_cli_error(*command)
    run_cli(*command, "logger.upload_cases=true", "logger.upload_overlays=1")
    crashed, resumed = list_log_files(tmp_path / "runs/study/unet/folder/seed0")
    assert read_records(crashed)["run"][0].run_id == read_records(resumed)["run"][0].run_id
    assert [read_records(path)["exit"][0].exit_code for path in (crashed, resumed)] == [1, 0]
    assert len(list(resumed.parent.glob("files/media/images/*"))) == 1
    assert len(list(resumed.parent.glob("files/media/table/*"))) == 1
    assert b"patient731" not in read_uploaded_bytes(resumed)


class MockServer:
    """Replaces `wandb.init`. An online run that it accepts is really written offline."""

    def __init__(self):
        self.is_reachable, self.deleted_ids, self.started_runs, self._real_init = True, set(), [], wandb.init

    def __call__(self, *, id, mode, **kwargs):
        if mode == "online" and (not self.is_reachable or id in self.deleted_ids):
            raise wandb.errors.CommError("run was deleted" if self.is_reachable else "timed out")
        self.started_runs.append((id, mode))
        return self._real_init(id=id, mode="offline", **kwargs)


@pytest.fixture
def server(monkeypatch):
    server = MockServer()
    monkeypatch.setattr(wandb, "init", server)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    return server


def test_run_that_was_deleted_continues_under_one_new_id(command, server):
    with SCORING_CRASH:
        get_cli_error(*command)
        server.deleted_ids.add(server.started_runs[0][0])
        get_cli_error(*command)
    run_cli(*command)
    first, second, third = server.started_runs
    assert first[0] != second[0]
    assert second == third == (second[0], "online")


def test_training_continues_offline_without_internet(command, server, tmp_path, capsys):
    server.is_reachable = False
    run_cli(*command)
    assert [mode for _, mode in server.started_runs] == ["offline"]
    assert "Continuing offline" in capsys.readouterr().err
    _, history = read_config_and_history(*list_log_files(tmp_path / "runs/study/unet/folder/seed0"))
    assert len(history["val/dice"]) == 2


def list_plotted_keys(sections):
    axes = [getattr(panel, axis, []) for s in sections for panel in s.panels for axis in ("metrics", "x", "y")]
    return {key for axis in axes for key in ([axis] if isinstance(axis, str) else axis)}


def test_dashboard_plots_keys_that_a_2d_run_logs(command, tmp_path):
    downloads = write_uclm(tmp_path / "downloads")
    run_cli(*command, "external=[uclm]", f"data_dir={downloads}", "classes=[benign,malignant]")
    run = tmp_path / "runs/study/unet/folder/seed0"
    config, history = read_config_and_history(*list_log_files(run))
    workspace = dashboard.build_workspace("lab", "study")
    plotted_keys = list_plotted_keys(section for section in workspace.sections if "ABUS" not in section.name)
    other_datasets = {f"external/{name}/dice" for name in ("busi", "breast", "busbra")}
    assert plotted_keys - set(history) == {"test/hd95_px", *other_datasets}
    assert (
        {group.name for group in workspace.runset_settings.groupby} == {"dataset", "variant", "recipe"} <= set(config)
    )
    assert history["test/dice/malignant"] == [read_summary(run)["per_class"]["malignant"]["dice"]]


@pytest.mark.large
def test_dashboard_plots_keys_that_an_abus_run_logs(command, tmp_path):
    run_cli("simulate", "abus", "--out", tmp_path / "volumes", "--cases", 12)
    budget = ["trainer.max_epochs=1", "abus.classifier_epochs=1", "abus.spacing=[4,1,1]", "image_size=32"]
    run_cli("train", "experiment=abus", *budget, "report=false", f"data_dir={tmp_path / 'volumes'}", *command[-3:])
    _, history = read_config_and_history(*list_log_files(tmp_path / "runs/study/yolov5n/volumes/seed0"))
    sections = [section for section in dashboard.build_workspace("lab", "study").sections if "ABUS" in section.name]
    assert len(sections) == 2
    assert list_plotted_keys(sections) - set(history) <= {"external/sensitivity", "external/mean_sensitivity"}


def test_local_loggers_record_the_curves_and_the_scores(phantoms, tmp_path):
    data = ["dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=2", "callbacks=lr_monitor"]
    for logger in ("csv", "tensorboard"):
        run_cli("train", *TINY, *data, f"logger={logger}", f"name={logger}", f"out={tmp_path}")
    run = tmp_path / "csv/unet/folder/seed0"
    curves, scores = read_csv(run / "csv/version_0/metrics.csv"), read_csv(run / "csv/scores/metrics.csv")
    assert curves["val/loss"].dropna().tolist() == pytest.approx(read_csv(run / "history.csv")["val_loss"].tolist())
    assert scores["test/dice"].tolist() == pytest.approx([read_summary(run)["dice"]])
    events = b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/*/*/*/tensorboard/*/events.*"))
    assert all(name in events for name in (b"val/dice", b"train/loss", b"test/dice", b"test/weighted_iou"))
