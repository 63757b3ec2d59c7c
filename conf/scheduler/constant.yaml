_target_: bus_seg.modules.Schedule
shape: constant
warmup: 0.0
