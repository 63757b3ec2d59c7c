# @package _global_
defaults:
  - base/recommended
  - _self_
  - override /augment@_global_.augment: scanner_mosaic
  - override /loss@_global_.loss: outline

image_size: 192
steps: 2000 # three times as many transfer no better
normal_share: 0.25
model:
  name: fast
  encoder: mobilenetv4_conv_small.e2400_r224_in1k
  network:
    _target_: bus_seg.networks.LesionNet
    outputs: ${model.outputs}
    widths: [16, 32, 64, 96]
    diagnoses: true
    encoder:
      _target_: bus_seg.networks.ConvEncoder
      name: ${model.encoder}
      pretrained: ${model.pretrained}
      lr_multiplier: 0.3
