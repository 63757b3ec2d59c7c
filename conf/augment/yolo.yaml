# Ultralytics' defaults. Of its hue, saturation and value gains, only the last changes a grayscale image.
defaults: [none, _self_]
scale: 0.5
translate: 0.1
flip: 0.5
mosaic: 1.0
# A budget in steps has only ten long epochs.
close_mosaic: ${bus_seg.if:${bus_seg.counts_steps:${trainer.max_epochs},${steps}},1,10}
jitter: 1.0
contrast: 0.4
