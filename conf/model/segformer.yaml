defaults: [base/semantic, _self_]
name: segformer
encoder: pvt_v2_b0.in1k # timm has no MiT; PVTv2 has the same kind of block
network:
  _target_: bus_seg.networks.smp_network
  architecture: segformer
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
