# @package _global_
# For a GPU. Untried: it has never been trained, so compare it with `accurate` on your validation data.
defaults:
  - accurate
  - _self_

image_size: 384
batch_size: 16
steps: 2000
model:
  name: accurate_large
  encoder: vit_base_patch14_dinov2.lvd142m
  second_encoder: sam2_hiera_base_plus
