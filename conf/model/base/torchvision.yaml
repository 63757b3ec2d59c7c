# @package _global_
# Slice detectors for experiment=abus.
model:
  kind: boxes
  pretrained: true # true, false, or a file of encoder weights
  encoder: resnet18.a1_in1k
  ema_decay: 0.99
  network:
    _target_: bus_seg.abus.networks.TorchvisionDetector
    architecture: ${model.name}
    encoder: ${model.encoder}
    pretrained: ${model.pretrained}
  module:
    _target_: bus_seg.abus.modules.TorchvisionSliceModule
    network: ${model.network}
    optimizer: ${optimizer}
    scheduler: ${scheduler}
    ema_decay: ${model.ema_decay}
