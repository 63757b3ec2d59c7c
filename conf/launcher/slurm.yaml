# @package _global_
# A job that reaches its time limit is requeued, and resumes from its checkpoint. Needs the extra "slurm".
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    name: bus-seg
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 240
    max_num_timeout: 20
