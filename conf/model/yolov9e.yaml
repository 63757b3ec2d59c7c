defaults: [base/yolo, _self_]
name: yolov9e
