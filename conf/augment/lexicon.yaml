# The UNet3+ paper's.
defaults: [none, _self_]
rotate: 90.0
transforms:
  - { _target_: albumentations.GaussianBlur, p: 0.5 }
  - { _target_: albumentations.ElasticTransform, alpha: 120, sigma: 12, approximate: true, p: 0.5 }
