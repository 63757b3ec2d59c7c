# A small model for studies that need many runs. Use it with --config-dir experiments/conf.
defaults: [base/semantic, _self_]
name: cheap
encoder: mobilenetv3_large_100.ra_in1k
network:
  _target_: bus_seg.networks.smp_network
  architecture: fpn
  encoder: ${model.encoder}
  outputs: ${model.outputs}
  pretrained: ${model.pretrained}
  decoder_pyramid_channels: 48
  decoder_segmentation_channels: 32
