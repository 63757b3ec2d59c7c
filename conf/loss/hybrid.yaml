# UNet3+'s.
_target_: bus_seg.modules.SegmentationLoss
cross_entropy: 0.0
dice: 0.0
focal: 1.0
ms_ssim: 1.0
iou: 1.0
