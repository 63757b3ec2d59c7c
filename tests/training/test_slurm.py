"""A real one-node SLURM cluster on loopback."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bus_seg.storage.sweeps import read_jobs
from tests.support import TINY, get_cli_error, run_cli

CLUSTER_SCRIPT = Path(__file__).parents[2] / "experiments/slurm/cluster.sh"
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
SLURM = ["launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.mem_gb=4"]
SLOW_CALLBACK = """
import os, time
from pytorch_lightning import Callback


class SlowFirstAttempt(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ and batch_idx == 0:
            time.sleep(12)
"""

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(
        not all(shutil.which(name, path=SEARCH_PATH) for name in ("slurmctld", "slurmd", "munged")),
        reason="needs slurm-wlm and munge",
    ),
]


def find_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [str(server.getsockname()[1]) for server in (first, second)]


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    state = tmp_path_factory.mktemp("slurm")
    process = subprocess.Popen([CLUSTER_SCRIPT, state, *find_free_ports()])
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("SLURM_CONF", str(state / "slurm.conf"))
            deadline = time.monotonic() + 60
            while not (state / "node.log").exists() or subprocess.getoutput("sinfo -h -o %t") != "idle":
                assert process.poll() is None and time.monotonic() < deadline, f"see the logs in {state}"
                time.sleep(0.5)
            yield
    finally:
        process.terminate()
        process.wait()


@pytest.fixture
def command(phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["train", *TINY, "dataset=folder", f"dataset.root={phantoms}"]


def test_job_that_reaches_its_time_limit_is_requeued_and_repeats_no_epoch(command, tmp_path):
    (tmp_path / "slow_callback.py").write_text(SLOW_CALLBACK)
    command += ["trainer.max_epochs=20", "workers=1", "+callbacks.slow._target_=slow_callback.SlowFirstAttempt"]
    run_cli(*command, *SLURM, "hydra.launcher.timeout_min=4", "hydra.launcher.signal_delay_s=70")
    (job,) = read_jobs(["runs"])
    assert job.status == "finished"
    log = "".join(path.read_text() for path in tmp_path.glob("runs/.sweeps/*/.submitit/*/*_log.*"))
    assert log.count("Requeued job") == 1
    assert 0 < int(re.search(r"resuming after epoch (\d+)", log)[1]) < 20
    assert re.findall(r"epoch (\d+)/20", log) == [str(epoch) for epoch in range(1, 21)]

    run_cli(*command, "out=reference")
    (reference,) = read_jobs(["reference"])
    weights, reference_weights = (run.directory / "weights.safetensors" for run in (job, reference))
    assert weights.read_bytes() == reference_weights.read_bytes()


def test_train_runs_inside_an_allocation_of_several_tasks(command, tmp_path):
    script = shlex.join([sys.executable, "-m", "bus_seg", *command, "trainer.max_epochs=1"])
    result = subprocess.run(["sbatch", "--wait", "-n", "8", "--output=job.log", f"--wrap={script}"])
    assert result.returncode == 0, (tmp_path / "job.log").read_text()
    assert [job.status for job in read_jobs(["runs"])] == ["finished"]


def test_invalid_partition_is_an_input_error(command):
    assert "invalid partition" in get_cli_error(*command, *SLURM, "hydra.launcher.partition=missing").lower()
