# Any other argument of Lightning's Trainer can be added, as in +trainer.max_time=00:01:00:00.
max_epochs: null # 100, unless `steps` is the budget
accelerator: auto
devices: 1 # more than one runs DDP
precision: auto # mixed on a GPU; `mixed` also on a CPU that has bfloat16
