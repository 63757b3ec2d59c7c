# @package _global_
model:
  nominal_batch: 8
trainer:
  max_epochs: 15
