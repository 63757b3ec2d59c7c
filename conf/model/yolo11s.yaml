defaults: [base/yolo, _self_]
name: yolo11s
