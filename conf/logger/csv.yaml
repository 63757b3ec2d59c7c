_target_: bus_seg.training.tracking.Tracker
logger:
  _target_: pytorch_lightning.loggers.CSVLogger
  _partial_: true
  name: csv
