# Normal images count in the cross-entropy alone. In the Dice term they would reward an empty prediction.
defaults: [dice, _self_]
present_only: true
