# The protocol of the YOLO benchmark paper. It leaks, and the results say how much.
defaults: [grouped, _self_]
grouped: false
val: 0.1
test: 0.1
train_on_normals: false
