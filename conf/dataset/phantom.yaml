_target_: bus_seg.datasets.sources.simulated
name: phantom
cases: 240
seed: 0
