_target_: bus_seg.modules.SegmentationLoss
cross_entropy: 1.0
dice: 0.0
