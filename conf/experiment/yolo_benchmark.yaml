# @package _global_
# "Benchmarking YOLOs in breast ultrasound lesion segmentation": 224 runs. Add split=grouped to remove its leaks.
defaults:
  - override /split: image

name: yolo_benchmark
external: [busi, uclm]
image_size: 512
batch_size: 16
report: true
split: # repeated here, so that split=grouped changes the grouping alone
  val: 0.1
  test: 0.1
  train_on_normals: false
trainer:
  max_epochs: 100
hydra:
  sweeper:
    params:
      model: yolov5n,yolov5s,yolov8n,yolov8s,yolov8m,yolov9c,yolov9e,yolo11n,yolo11s,yolo11m,yolo11l,yolo11x,unet,deeplabv3plus
      dataset: busi,uclm
      seed: range(8)
