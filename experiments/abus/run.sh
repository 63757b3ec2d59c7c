#!/usr/bin/env bash
# Usage: run.sh OUT
set -euo pipefail
export OMP_NUM_THREADS=1
[ -f "$1/sim/manifest.csv" ] || bus-seg simulate abus --out "$1/sim" --cases 400
python "$(dirname "$0")/baseline.py" "$1/sim" --volumes 400
bus-seg train experiment=abus abus.mining=true,false data_dir="$1/sim" out="$1"
