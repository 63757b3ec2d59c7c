#!/usr/bin/env bash
# Usage: [MINUTES=30] [NNUNET_PYTHON=python] run.sh DATA_DIR OUT [ENTRY...], from the repository's root
set -euo pipefail
export OMP_NUM_THREADS=1
data=$1 out=$2 minutes=${MINUTES:-30}
shift 2
common=(name=leaderboard dataset=busi batch_size=8 data_dir="$data" out="$out")
mixed=trainer.precision=mixed
declare -A overrides=(
  [accurate]=""
  [fast]="" # bfloat16 would slow it down
  [unet]=$mixed
  [unet3plus]="$mixed model.network.width=16" # the published 64 would leave too few steps
  [deeplabv3plus]=$mixed
  [yolo11n]="$mixed model.pretrained=false model.nominal_batch=8"
)
(($#)) || set -- "${!overrides[@]}" nnunet ultralytics
for entry in "$@"; do
  if [[ -v overrides[$entry] ]]; then
    read -ra settings <<<"model=$entry ${overrides[$entry]}"
    # The budget is kept, since another one would start a new run instead of resuming.
    budget=$out/leaderboard_work/$entry.txt
    mkdir -p "$out/leaderboard_work"
    [[ -s $budget ]] || python -m experiments.leaderboard.budget "$minutes" "${common[@]}" "${settings[@]}" >"$budget"
    bus-seg train "${common[@]}" "${settings[@]}" "$(<"$budget")" "external=[breast,uclm]"
  else
    python -m experiments.leaderboard.peer "$entry" "$data" "$out" --minutes "$minutes" --nnunet "${NNUNET_PYTHON:-python}"
  fi
done
bus-seg report "$out/leaderboard" --out "$out/leaderboard/report" --no-images
python -m experiments.leaderboard.race "$out"
