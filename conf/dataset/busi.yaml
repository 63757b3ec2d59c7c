_target_: bus_seg.load_dataset
layout: busi
root: ${data_dir}
masks: null # see folder.yaml
