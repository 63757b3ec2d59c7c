# Trains on the datasets in `combine` other than `dataset`, and scores all of `dataset`.
defaults: [grouped, _self_]
leave_one_out: true
