defaults: [base/semantic, _self_]
name: pspnet
encoder: resnet50.a1_in1k
network:
  _target_: bus_seg.networks.smp_network
  architecture: pspnet
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
  # The whole encoder, dilated, as published. smp's default stops after three stages.
  encoder_depth: 5
  output_stride: 8
