# For ABUS slices: the paper's mosaic, and other scanners' gain and speckle.
defaults: [none, _self_]
scale: 0.25
stretch: 0.15
translate: 0.05
flip: 0.5
mosaic: 0.5
scanner: 0.8
