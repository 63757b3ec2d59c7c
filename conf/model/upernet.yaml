defaults: [base/semantic, _self_]
name: upernet
encoder: resnet50.a1_in1k
network:
  _target_: bus_seg.networks.smp_network
  architecture: upernet
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
