# A small network needs more variety than a large pretrained one.
defaults: [scanner, _self_]
scale: 0.42
mosaic: 0.6
