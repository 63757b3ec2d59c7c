# @package _global_
defaults:
  - override /optimizer@_global_.optimizer: adamw
  - override /scheduler@_global_.scheduler: cosine

# The saved weights are a moving average that starts at the base model, which keeps about half its weight in 150 steps.
steps: 150
batch_size: 8
augment:
  close_mosaic: 0
model:
  nominal_batch: 8
  warmup_epochs: 0
  ema_decay: 0.995
  normal_fp_target: 0.2
  module:
    ema_warmup: 1
optimizer:
  lr: 1.0e-4
trainer:
  # A hospital has too few validation images to select an epoch, so only the last epoch is validated, unless a callback
  # or the scheduler monitors the score.
  check_val_every_n_epoch: ${bus_seg.validation_period:${trainer.max_epochs},${steps},${callbacks},${oc.select:scheduler.patience,null}}
