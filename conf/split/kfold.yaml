# Sweep fold=0,1,2,3,4. The report pools the out-of-fold cases.
defaults: [grouped, _self_]
folds: 5
