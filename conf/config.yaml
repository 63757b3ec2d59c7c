defaults:
  - _self_
  - dataset: phantom
  - split: auto
  - augment: standard
  - loss: dice
  - optimizer: adamw
  - scheduler: auto
  - trainer: default
  - callbacks: none
  - logger: none
  - model: accurate
  - fine_tuning: null # init=RUN chooses it
  - launcher: null
  - experiment: null
  - optional per_model: ${experiment}/${model} # an experiment's settings for one model
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: default # the experiment's name, and its directory under `out`
out: runs
data_dir: data
combine: [] # additional training datasets
external: [] # external test sets
same_patients: null # whether equal patient IDs in two of your directories are one person; an external set asks
keep_columns: [] # additional manifest columns to copy into cases.csv
init: null # a run, or a directory of runs, to fine-tune
teacher: null # a run on the same split to distil from
seed: 0
fold: 0
image_size: 256
resize: square # square or rectangle: keep the aspect ratio, and pad to that shape; stretch: fill the square
batch_size: 16
steps: null # total number of training batches; trainer.max_epochs overrides it
classes: null # null: the dataset's classes. [benign,malignant] segments each pathology as a class.
class_weights: null # by name, as in {malignant:2}
normal_share: null # maximum fraction of normal images in an epoch
sampling_weights: null # how often a pass draws each image, by dataset name or "normal", as in {uclm:2,normal:3}
clean: false # crop screen captures, and remove text and calipers
workers: null
compile: false # torch.compile the network for training
checkpoint_seconds: 300 # minimum time between two resume checkpoints; 0 writes one after every epoch
test: true # false: stop after validation. Repeating the command with true scores the run without retraining.
report: false # write <out>/<name>/report when the sweep ends
job: bus_seg.training.image_job.ImageJob
monitor: val/dice # the metric that callbacks monitor

hydra:
  output_subdir: null
  help:
    template: |
      Usage: bus-seg train [-m] [--config-dir DIR] key=value[,value...] ...

      Commas sweep: bus-seg train -m model=unet,yolo11n dataset=busi,uclm seed=0,1 data_dir=DIR

      == Choices, as in model=unet ==

      $APP_CONFIG_GROUPS
      == Settings, as in trainer.max_epochs=20 ==

      $CONFIG
