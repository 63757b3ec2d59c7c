#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT
set -euo pipefail
export OMP_NUM_THREADS=1
bus-seg train -m --config-dir "$(dirname "$0")/../conf" name=cleaning model=cheap clean=false,true dataset=uclm seed=0,1,2 \
  "external=[busi]" image_size=128 batch_size=8 trainer.max_epochs=8 data_dir="$1" out="$2"
bus-seg report "$2/cleaning" --out "$2/cleaning/report"
