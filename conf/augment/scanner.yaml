# Imitates other scanners: their field of view, gain, dynamic range, speckle, shadows and calipers.
defaults: [none, _self_]
scale: 0.3
stretch: 0.2
translate: 0.12
rotate: 10.0
flip: 0.5
scanner: 0.9
calipers: 0.3
