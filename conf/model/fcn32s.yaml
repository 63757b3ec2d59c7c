defaults: [base/semantic, _self_]
name: fcn32s
encoder: vgg16.tv_in1k
network:
  _target_: bus_seg.networks.FCN32s
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
