# Maximises the validation score over the swept settings. Needs the extra "optuna".
_target_: bus_seg.training.tuning.SearchSettings
_recursive_: false
n_trials: 20 # in total, including failed trials and those of earlier commands
n_jobs: null # trials at a time; null: as many as launcher=joblib runs, otherwise 1
direction: maximize
study_name: null # null: a digest of the search space, the other settings, the user's code and the data
storage: null # a database URL; null: <out>/.sweeps/optuna.log
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
params: null # the search space, if it is not on the command line
