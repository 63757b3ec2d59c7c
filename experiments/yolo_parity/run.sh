#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT
set -euo pipefail
export OMP_NUM_THREADS=1
size=96 batch=8 epochs=30 out="$2/yolo_parity"
busi=$(dirname "$(find "$1" -type d -name malignant -print -quit)")
for seed in 0 1 2; do
  bus-seg train name=yolo_parity model=yolo11n model.pretrained=false model.nominal_batch=$batch dataset=busi seed=$seed \
    split.train_on_normals=false split.test=0.3 image_size=$size batch_size=$batch trainer.max_epochs=$epochs data_dir="$1" out="$2"
  run="$out/yolo11n/busi/seed$seed" peer="$out/peer/seed$seed"
  [ -f "$peer/split.csv" ] || bus-seg convert "$busi" --to ultralytics --split "$run/split.csv" --out "$peer"
  [ -d "$peer/masks" ] || python "$(dirname "$0")/../peers/yolo.py" "$peer" --size $size --batch $batch --epochs $epochs --seed $seed
  bus-seg predict "$run" "$peer/images/test" --out "$peer/bus_seg_masks"
  for side in bus_seg_masks:bus_seg masks:ultralytics; do
    bus-seg score "$busi" "$peer/${side%:*}" --split "$run/split.csv" --model "${side#*:}" --trained-on busi --seed $seed \
      --out "$out/scores/${side#*:}/seed$seed"
  done
done
bus-seg report "$out/scores" --out "$out/report"
