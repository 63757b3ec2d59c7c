_target_: bus_seg.modules.Schedule
shape: cosine
warmup: 0.05
