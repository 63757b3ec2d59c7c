# A patient and all near-duplicates of that patient's images stay in one subset.
grouped: true
val: 0.15
test: 0.15
train_on_normals: true
folds: null
file: null # a table with the columns id and split, used in place of a drawn split
allow_leaks: false
leave_one_out: false
own: false
seed: null # fixes the split while `seed` varies; null uses `seed`
official: null # see split=official
