_target_: bus_seg.training.tracking.Tracker
logger:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  _partial_: true
  name: tensorboard
  default_hp_metric: false
