defaults: [base/yolo, _self_]
name: yolo26n
