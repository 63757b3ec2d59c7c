_target_: bus_seg.datasets.sources.simulated
name: lexicon
cases: 240
seed: 0
