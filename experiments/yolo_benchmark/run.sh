#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT [VARIANT...]
set -euo pipefail
export OMP_NUM_THREADS=1
data=$1 out=$2
shift 2
(($#)) || set -- yolov5{n,s} yolov8{n,s,m} yolov9{c,e} yolo11{n,s,m,l,x}
for variant in "$@"; do
  bus-seg train experiment=yolo_benchmark model="$variant" dataset=busi seed=0 image_size=96 batch_size=8 \
    model.pretrained=false model.nominal_batch=8 trainer.max_epochs=30 trainer.precision=mixed report=false \
    data_dir="$data" out="$out"
done
bus-seg report "$out/yolo_benchmark" --out "$out/yolo_benchmark/report" --no-images
