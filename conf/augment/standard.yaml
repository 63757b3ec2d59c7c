# No vertical flip or large rotation: the probe is always at the top, and shadows fall down.
defaults: [none, _self_]
scale: 0.3
translate: 0.1
rotate: 10.0
flip: 0.5
gamma: 0.7
jitter: 0.7
brightness: 0.1
contrast: 0.3
blur: 0.2
