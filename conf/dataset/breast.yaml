_target_: bus_seg.load_dataset
layout: breast
root: ${data_dir}
