_target_: bus_seg.data.Augmentation
scale: 0.0
translate: 0.0
rotate: 0.0
flip: 0.0
mosaic: 0.0
close_mosaic: 0
transforms: []
