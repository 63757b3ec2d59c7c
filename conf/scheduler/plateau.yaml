# Any torch scheduler can be given like this. It steps after each epoch.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
_partial_: true
mode: max
factor: 0.3
patience: ${bus_seg.patience:${trainer.max_epochs},${steps}}
