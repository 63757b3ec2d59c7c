# @package _global_
name: demo
external: [phantom_b]
image_size: 64
batch_size: 8
report: true
model:
  pretrained: false
trainer:
  max_epochs: 5
hydra:
  sweeper:
    params:
      model: unet,yolo11n
      seed: 0,1
