defaults: [base/yolo, _self_]
name: yolov8m
