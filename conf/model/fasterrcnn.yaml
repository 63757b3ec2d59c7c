defaults: [base/torchvision, _self_]
name: fasterrcnn
