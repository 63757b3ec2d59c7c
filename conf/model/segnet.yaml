defaults: [base/semantic, _self_]
name: segnet
encoder: vgg16.tv_in1k
network:
  _target_: bus_seg.networks.SegNet
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
