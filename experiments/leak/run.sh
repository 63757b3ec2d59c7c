#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT
set -euo pipefail
export OMP_NUM_THREADS=1
sweep=(--config-dir "$(dirname "$0")/../conf" name=leak model=cheap split=image,grouped seed=0,1,2,3
  split.val=0.1 split.test=0.2 split.train_on_normals=false image_size=96 batch_size=8 data_dir="$1" out="$2")
bus-seg train -m "${sweep[@]}" dataset=busi trainer.max_epochs=10
bus-seg train -m "${sweep[@]}" dataset=uclm trainer.max_epochs=20
bus-seg report "$2/leak" --out "$2/leak/report"
