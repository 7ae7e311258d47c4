#!/bin/bash
# Pretrains ViT-B/16 on ImageNet-21K:  sbatch [-N NODES] slurm/pretrain_vit_b.sh [RECIPE] [key=value ...]
# Name a recipe, such as vit_b16_21k_fast, to train that one. The site's settings are in site.sh,
# which also shows how to do without --exclusive and --mem=0.
#SBATCH --job-name=vit_b16_21k
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=swinvit-%j.out

if [[ $# == 0 || $1 == *=* ]]; then
  set -- vit_b16_21k "$@"
fi
# Slurm runs a copy of this file, and only Slurm knows where the original lies.
job=$(env -u SLURM_CLUSTERS scontrol show job "$SLURM_JOB_ID")
folder=$(sed -n 's|^ *Command=\(.*/\)pretrain_[^/ ]*\.sh.*|\1|p' <<< "$job" | head -n 1)
export SWINVIT_SLURM_DIR=${SWINVIT_SLURM_DIR:-${folder:-$SLURM_SUBMIT_DIR/slurm}}
exec bash "$SWINVIT_SLURM_DIR/job.sh" gpu pretrain "$@"
