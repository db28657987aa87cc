#!/usr/bin/env bash
# Runs every published study, and copies what the docs show or link to into outputs/reference/.
# Name some to run only those. It resumes, like the commands that it calls.
# The studies on CIFAR-10 run if CIFAR10 names a folder of its images, with train/ and test/.
# That on Tiny ImageNet runs if TINY_IMAGENET names one, with train/ and val/.
set -euo pipefail
cd "$(dirname "$0")/.."

command_of() {
  case "$1" in
    diagnose) echo diagnose ;;
    diagnose_overfit) echo diagnose experiment=overfit ;;
    diagnose_language) echo diagnose experiment=language ;;
    language) echo sweep experiment=language study.seeds=5 ;;
    cutoff_more_seeds) echo "sweep seed=10 study.seeds=40 study.values=[1,2,3] study.references=[none]" ;;
    resnet_gde) echo sweep study=gradients experiment=resnet_gde seed=100 gde.points=12 gde.reference_size=all ;;
    cifar_late) echo "sweep experiment=cifar_late study=late study.shares=[0.166666667]" \
      "study.references=[standard] seed=100 study.seeds=20" ;;
    cifar_rates) echo "sweep experiment=cifar_late study=rate study.values=[0.2,0.4,0.6] schedule=standard" \
      "study.schedules=[standard] study.references=[standard] dataset.evaluate_on=validation seed=1000 study.seeds=3" ;;
    cifar_cutoff) echo "sweep experiment=cifar_late study=late study.references=[standard,none] seed=100 study.seeds=3" ;;
    cifar_early) echo "sweep experiment=cifar_early study=lr study.key=null study.values=null" \
      "study.tune_values=[0.001,0.002,0.004] study.tune_seeds=2 seed=100 study.seeds=6" ;;
    tiny_imagenet_gde) echo sweep experiment=tiny_imagenet_gde study=gradients seed=100 study.seeds=3 ;;
    *) echo "sweep study=$1" ;;
  esac
}

files_of() {
  case "$1" in
    diagnose*) echo verdict.json ;;
    cutoff) echo table.md results.csv paper_cutoff.png cutoff.png ;;
    gradients) echo table.md paper_gde.png gde_parts.png ;;
    lr | grid) echo table.md "$1.png" ;;
    language) echo table.md cutoff.png ;;
    cifar_cutoff) echo table.md paper_cutoff.png ;;
    tiny_imagenet_gde) echo table.md paper_gde.png gde_parts.png layers.png ;;
    *) echo table.md ;;
  esac
}

[ $# -gt 0 ] || set -- cutoff gradients diagnose diagnose_overfit lr rate grid warmup batch_size \
  shape strategy late kind cutoff_more_seeds resnet_gde language diagnose_language \
  ${CIFAR10:+cifar_rates cifar_late cifar_cutoff cifar_early} ${TINY_IMAGENET:+tiny_imagenet_gde}
for name in "$@"; do
  from="outputs/published/$name" to="outputs/reference/$name" started=$SECONDS
  read -ra command <<< "$(command_of "$name")"
  [[ $name != cifar_* ]] || command+=("dataset.root=${CIFAR10:?Set it to a folder of CIFAR-10}")
  [[ $name != tiny_* ]] || command+=("dataset.root=${TINY_IMAGENET:?Set it to a folder of Tiny ImageNet}")
  scripts/run.sh "${command[@]}" "output_dir=$from"
  echo "$name took $((SECONDS - started)) s."
  mkdir -p "$to"
  for file in $(files_of "$name"); do
    cp "$from/$file" "$to/"
  done
  [[ $name != tiny_* ]] || .venv/bin/python scripts/gde_by_step.py "$from" > "$to/by_step.md"
done
