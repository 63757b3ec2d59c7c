_target_: bus_seg.load_dataset
layout: busbra
root: ${data_dir}
