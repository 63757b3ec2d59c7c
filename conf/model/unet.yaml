defaults: [base/semantic, _self_]
name: unet
encoder: resnet18.a1_in1k # null: the classic network
network:
  _target_: bus_seg.networks.unet
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
