#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT [STUDY...], where a study is one of those below
set -euo pipefail
export OMP_NUM_THREADS=1
data=$1 out=$2
shift 2
busi="dataset=busi external=[breast,uclm]"
uclm="dataset=uclm external=[breast,busi]"
declare -A studies=(
  [accurate0]="name=recommended model=accurate $busi"
  [accurate1]="name=recommended model=accurate $busi seed=1"
  [accurate_uclm]="name=recommended model=accurate $uclm"
  [accurate_both]="name=recommended model=accurate dataset=busi combine=[uclm] external=[breast]"
  [fast0]="name=recommended model=fast $busi"
  [fast1]="name=recommended model=fast $busi seed=1"
  [fast_uclm]="name=recommended model=fast $uclm"
  [long]="name=ablation model=fast steps=6000 $busi seed=0,1"
  [long_uclm]="name=ablation model=fast steps=6000 $uclm"
  [distilled]="name=ablation model=fast $busi teacher=$out/recommended/accurate/busi"
)
(($#)) || set -- $(printf '%s\n' "${!studies[@]}" | sort) # the teacher comes before its student
for study in "$@"; do
  read -ra settings <<<"${studies[$study]}"
  bus-seg train "${settings[@]}" data_dir="$data" out="$out"
done
for name in recommended ablation; do
  [[ ! -d $out/$name ]] || bus-seg report "$out/$name" --out "$out/$name/report" --no-images
done
