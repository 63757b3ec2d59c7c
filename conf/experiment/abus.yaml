# @package _global_
# Lesion detection in 3D volumes. data_dir or dataset.root names their directory.
defaults:
  - override /model: yolov5n
  - override /dataset: volumes
  - override /augment: slices

name: abus
job: bus_seg.abus.job.VolumeJob
monitor: val/ap
image_size: 128 # of a training tile; whole slices are searched
batch_size: 16
report: true
model:
  pretrained: false
trainer:
  max_epochs: 12
  precision: mixed
abus:
  spacing: [1.0, 0.35, 0.35] # mm between slices, in depth and laterally, to which every volume is resampled
  samples_per_lesion: 8 # in an epoch
  transformer: true
  fusion: true
  linking: true
  suppression: true
  mining: true
  classifier: true
  classifier_epochs: 14
  classifier_width: 12
  rule: iou
