# The test folds that BUS-BRA's authors published. Sweep fold=0,1,2,3,4, or set split.folds=10.
defaults: [grouped, _self_]
folds: 5
official: true
