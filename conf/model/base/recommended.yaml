# @package _global_
defaults:
  - semantic
  - _self_

resize: stretch
batch_size: 8
model:
  ema_decay: 0.99
  ema_warmup: 100
  # The fraction of validation lesion images without a detection, once they imitate other scanners.
  missed_target: 0.03
  highest_confidence: 0.65 # easy validation images could otherwise raise it too far for the next hospital
  diagnoses: null # null: whenever benign and malignant lesions train
  module:
    relative: true
    diagnoses: ${model.diagnoses}
