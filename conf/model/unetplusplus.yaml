defaults: [base/semantic, _self_]
name: unetplusplus
encoder: resnet18.a1_in1k
network:
  _target_: bus_seg.networks.smp_network
  architecture: unetplusplus
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
