# @package _global_
# `model.module` is built as it stands. The other keys are settings, which it and `model.network` refer to.
model:
  kind: semantic
  pretrained: true # true, false, or a file of encoder weights
  encoder: null
  outputs: ${bus_seg.outputs:${classes}} # 1 for one class, else 1 + the number of classes
  confidence: 0.0
  normal_fp_target: null
  standardise: false
  ema_decay: 0.0
  ema_warmup: 200
  module:
    _target_: bus_seg.modules.SemanticModule
    network: ${model.network}
    loss: ${loss}
    optimizer: ${optimizer}
    scheduler: ${scheduler}
    confidence: ${model.confidence}
    standardise: ${model.standardise}
    ema_decay: ${model.ema_decay}
    ema_warmup: ${model.ema_warmup}
    slow_encoder: ${bus_seg.bool:${model.pretrained}}
