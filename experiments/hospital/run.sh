#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT BASE_RUN [STUDY...], where a study is one of those below
set -euo pipefail
export OMP_NUM_THREADS=1
data=$1 out=$2 base_run=$3
shift 3
# The fractions leave about as many lesion images as the name says, for training and validation together.
declare -A studies=(
  [breast40]="dataset=breast split.test=0.685 split.val=0.05"
  [breast10]="dataset=breast split.test=0.92 split.val=0.015"
  [uclm40]="dataset=uclm split.test=0.85 split.val=0.03"
  [uclm20]="dataset=uclm split.test=0.955 split.val=0.015"
)
(($#)) || set -- "${!studies[@]}"
for study in "$@"; do
  read -ra settings <<<"${studies[$study]}"
  bus-seg train name="$study" init="$base_run" "${settings[@]}" data_dir="$data" out="$out"
  bus-seg report "$out/$study" --out "$out/$study/report" --no-images
done
