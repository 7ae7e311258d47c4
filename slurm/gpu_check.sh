#!/bin/bash
# Checks that swinvit works on this cluster's GPUs:  sbatch [-N NODES] slurm/gpu_check.sh [PART ...]
# A failed check ends the job with status 1, and is not requeued. The site's settings are in site.sh,
# which also shows how to do without --exclusive and --mem=0.
#SBATCH --job-name=gpu_check
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=1:10:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=swinvit-%j.out

# Slurm runs a copy of this file, and only Slurm knows where the original lies.
job=$(env -u SLURM_CLUSTERS scontrol show job "$SLURM_JOB_ID")
folder=$(sed -n 's|^ *Command=\(.*/\)gpu_check\.sh.*|\1|p' <<< "$job" | head -n 1)
export SWINVIT_SLURM_DIR=${SWINVIT_SLURM_DIR:-${folder:-$SLURM_SUBMIT_DIR/slurm}}
exec bash "$SWINVIT_SLURM_DIR/job.sh" gpu gpu-check "$@"
