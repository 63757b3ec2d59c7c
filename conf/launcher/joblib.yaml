# @package _global_
# Runs jobs in parallel on this machine, balanced over its GPUs. Needs the extra "joblib".
defaults:
  - override /hydra/launcher: joblib

jobs_per_gpu: 1 # without a GPU, the number of parallel jobs

hydra:
  launcher:
    n_jobs: ${bus_seg.parallel_jobs:${jobs_per_gpu},${trainer.devices}}
    batch_size: 1
