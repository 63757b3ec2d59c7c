# @package _global_
# The saved weights are a moving average that starts at the base model, which keeps about half its weight in 150 steps.
steps: 150
model:
  ema_decay: 0.995
  ema_warmup: 1
  normal_fp_target: 0.2
fine_tuning_rates: # their encoders use about a tenth of the learning rate, so the default would be too low
  accurate: 1.0e-3
  accurate_large: 1.0e-3
optimizer:
  lr: ${oc.select:fine_tuning_rates.${model.name},3.0e-4}
trainer:
  # A hospital has too few validation images to select an epoch, so only the last epoch is validated, unless a callback
  # or the scheduler monitors the score.
  check_val_every_n_epoch: ${bus_seg.validation_period:${trainer.max_epochs},${steps},${callbacks},${oc.select:scheduler.patience,null}}
