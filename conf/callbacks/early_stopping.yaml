early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: ${monitor}
  mode: max
  patience: ${bus_seg.patience:${trainer.max_epochs},${steps}} # a fifth of the epochs, and at least 3
