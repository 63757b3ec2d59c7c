_target_: bus_seg.load_dataset
layout: uclm
root: ${data_dir}
masks: null # see folder.yaml
