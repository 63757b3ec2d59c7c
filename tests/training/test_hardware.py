"""GPU assignment. The GPU count is mocked; the file locks are real."""

from contextlib import ExitStack
from unittest import mock

from bus_seg.training.hardware import reserve_device, reserve_gpus


def test_surplus_jobs_are_balanced_over_the_gpus():
    with ExitStack() as jobs:
        assert [jobs.enter_context(reserve_gpus(3)) for _ in range(7)] == [[0], [1], [2], [0], [1], [2], [0]]
    with reserve_gpus(3) as indices:
        assert indices == [0]


def test_new_job_takes_the_gpu_with_the_fewest_running_jobs():
    jobs = [ExitStack() for _ in range(6)]
    assert [job.enter_context(reserve_gpus(2)) for job in jobs] == [[0], [1]] * 3
    for index in (0, 1, 3, 5):  # GPU 0 keeps two jobs, and GPU 1 none
        jobs[index].close()
    assert [jobs[index].enter_context(reserve_gpus(2)) for index in (0, 1, 3)] == [[1], [1], [0]]
    for job in jobs:
        job.close()


def test_parallel_ddp_jobs_take_disjoint_gpus():
    settings = {"accelerator": "auto", "devices": 2}
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.device_count", return_value=4),
        reserve_device(settings) as first,
        reserve_device(settings) as second,
        reserve_device(settings | {"devices": [3]}) as explicit,
    ):
        assert (first, second, explicit) == ({"devices": [0, 1]}, {"devices": [2, 3]}, {})
