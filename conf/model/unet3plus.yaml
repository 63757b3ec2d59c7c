defaults:
  - base/semantic
  - _self_
  - override /loss@_global_.loss: hybrid
name: unet3plus
encoder: resnet18.a1_in1k # null: the published encoder
gate: true
network:
  _target_: bus_seg.networks.UNet3Plus
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
  width: 64
  deep_supervision: true
  gate: ${model.gate}
