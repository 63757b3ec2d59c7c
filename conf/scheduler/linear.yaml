_target_: bus_seg.modules.Schedule
shape: linear
warmup: 0.05
