# @package _global_
# "Improving Breast Cancer Detection and Diagnosis through Semantic Segmentation Using the Unet3+ Deep Learning
# Framework". Its data is private: give your label maps (dataset=folder), or dataset=uclm classes=[benign,malignant].
# Add split=grouped to remove the leaks of an image-level split.
defaults:
  - override /dataset: lexicon
  - override /split: image
  - override /augment: lexicon
  - override /loss: cross_entropy
  - override /optimizer: adam
  - override /scheduler: constant

name: unet3plus_lexicon
image_size: 360
batch_size: 2
clean: true
report: true
published_encoders: # null is the network's own plain encoder
  unet3plus: null
  unet: null
  fcn32s: vgg16
  segnet: vgg16_bn
  pspnet: resnet50
  deeplabv3plus: resnet50
model:
  encoder: ${published_encoders.${model.name}}
  pretrained: false
  gate: false
  standardise: true
optimizer:
  lr: 0.01
split:
  val: 0.1
  test: 0.1
  train_on_normals: true
trainer:
  max_epochs: 100
hydra:
  sweeper:
    params:
      model: unet3plus,unet,fcn32s,segnet,pspnet,deeplabv3plus
