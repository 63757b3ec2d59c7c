# The dataset's own split if it has one, and otherwise a grouped one.
defaults: [grouped, _self_]
own: true
