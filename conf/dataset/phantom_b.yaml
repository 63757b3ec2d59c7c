_target_: bus_seg.datasets.sources.simulated
name: phantom_b
cases: 240
seed: 0
