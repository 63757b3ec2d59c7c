#!/usr/bin/env bash
# Usage: run.sh DATA_DIR OUT [MODEL...]
set -euo pipefail
export OMP_NUM_THREADS=1
data=$1 out=$2
shift 2
sweep=(experiment=unet3plus_lexicon split=grouped augment=standard loss=outline scheduler=auto optimizer.lr=0.002
  batch_size=4 model.pretrained=true trainer.precision=mixed trainer.max_epochs=null report=false
  data_dir="$data" out="$out")
resnet=model.encoder=resnet18.a1_in1k
declare -A networks=(
  [unet3plus]="$resnet model.network.width=16"
  [unet]=$resnet
  [fcn32s]=$resnet
  [segnet]=model.encoder=vgg16.tv_in1k
  [deeplabv3plus]=$resnet
  [pspnet]=$resnet
)
(($#)) || set -- "${!networks[@]}"
for model in "$@"; do
  read -ra network <<<"model=$model ${networks[$model]}"
  bus-seg train "${sweep[@]}" "${network[@]}" dataset=lexicon image_size=128 steps=1000
  bus-seg train "${sweep[@]}" "${network[@]}" dataset=busi "classes=[benign,malignant]" image_size=96 steps=1500
done
bus-seg report "$out/unet3plus_lexicon" --out "$out/unet3plus_lexicon/report"
