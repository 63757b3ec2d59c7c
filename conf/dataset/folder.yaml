_target_: bus_seg.load_dataset
layout: folder
root: ${data_dir}
name: folder
values: null # for label maps without a classes.csv, as in {1:mass,2:shadow,255:ignore}
accept_predictions: false # use the output of predict as ground truth, even if it is unedited
empty_is_normal: null # true: an image that an export lists without a shape is normal, and not unannotated
lesions: null # the class names that denote lesions, as in [benign,malignant]
masks: null # pattern of the ground-truth files, as in '*_mask.png'
