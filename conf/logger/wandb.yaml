_target_: bus_seg.training.wandb.WandbTracker
project: bus_seg
entity: null
offline: false
# These two send patient data.
upload_cases: false
upload_overlays: 0
