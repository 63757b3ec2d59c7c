# A manifest of 3D volumes, or TDSC-ABUS, for experiment=abus.
_target_: bus_seg.abus.dataset.load_volumes
root: ${data_dir}
name: volumes
