defaults: [base/yolo, _self_]
name: yolov5s
