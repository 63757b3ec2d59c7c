_target_: torch.optim.Adam
_partial_: true
lr: 1.0e-3
