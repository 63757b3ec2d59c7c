# @package _global_
defaults:
  - override /augment@_global_.augment: yolo
  - override /optimizer@_global_.optimizer: auto

resize: rectangle
model:
  kind: yolo
  pretrained: true # true for COCO weights, false, or a .pt file
  confidence: 0.25
  normal_fp_target: null
  nominal_batch: 64
  warmup_epochs: ${bus_seg.if:${bus_seg.counts_steps:${trainer.max_epochs},${steps}},0.3,3.0} # see close_mosaic
  ema_decay: 0.9999
  network:
    _target_: bus_seg.modules.YoloNetwork
    variant: ${model.name}
    n_classes: ${bus_seg.len:${classes}}
    pretrained: ${model.pretrained}
  module:
    _target_: bus_seg.modules.YoloModule
    network: ${model.network}
    optimizer: ${optimizer}
    scheduler: ${scheduler}
    confidence: ${model.confidence}
    nominal_batch: ${model.nominal_batch}
    warmup_epochs: ${model.warmup_epochs}
    ema_decay: ${model.ema_decay}
