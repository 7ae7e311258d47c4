#!/bin/bash
# submit.sh gpu|cpu [SBATCH OPTION...] -- ARGUMENT...: submits `swinvit ARGUMENT...` and prints the job's number.
set -eu
SWINVIT_SLURM_DIR=$(cd "$(dirname "$0")" && pwd)
export SWINVIT_SLURM_DIR
source "$SWINVIT_SLURM_DIR/site.sh"
kind=$1
shift
if [[ $kind == gpu ]]; then
  read -ra options <<< "$SWINVIT_GPU_JOB"
else
  read -ra options <<< "$SWINVIT_CPU_JOB"
  unset SBATCH_GPUS_PER_NODE
fi
while [[ $1 != -- ]]; do
  options+=("$1")
  shift
done
exec sbatch --parsable --requeue --open-mode=append "${options[@]}" "$SWINVIT_SLURM_DIR/job.sh" "$kind" "${@:2}"
