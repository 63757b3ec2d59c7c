# @package _global_
defaults:
  - base/recommended
  - _self_
  - override /augment@_global_.augment: scanner
  - override /loss@_global_.loss: outline

image_size: 256
steps: 600
normal_share: 0.12
trainer:
  precision: mixed
model:
  name: accurate
  encoder: vit_small_patch14_dinov2.lvd142m
  second_encoder: sam2_hiera_tiny # or null
  second_pretrained: ${bus_seg.bool:${model.pretrained}}
  network:
    _target_: bus_seg.networks.build_ensemble
    outputs: ${model.outputs}
    image_size: ${image_size}
    diagnoses: true
    encoders:
      first:
        name: ${model.encoder}
        pretrained: ${model.pretrained}
      second:
        name: ${model.second_encoder}
        pretrained: ${model.second_pretrained}
