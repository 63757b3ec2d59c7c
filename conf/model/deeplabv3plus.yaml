defaults: [base/semantic, _self_]
name: deeplabv3plus
encoder: resnet50.a1_in1k
network:
  _target_: bus_seg.networks.smp_network
  architecture: deeplabv3plus
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
