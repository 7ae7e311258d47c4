# Everything about your cluster. The other scripts read this file; each value can also come from the environment.

# sbatch chooses the partition, account and GPUs before a script runs, so they cannot be set from inside one.
# Run `source slurm/site.sh` in your shell once, and every sbatch picks them up.
# export SBATCH_PARTITION=gpu
# export SBATCH_ACCOUNT=my-project
# export SBATCH_GPUS_PER_NODE=8

# sbatch options of the jobs that swinvit submits itself: transfer evaluations and the stages of a pipeline.
: "${SWINVIT_GPU_JOB=--nodes=1 --exclusive --mem=0 --time=4:00:00}"
: "${SWINVIT_CPU_JOB=--nodes=1 --exclusive --mem=0 --time=4:00:00}"

# What a rank runs inside, if anything, such as "apptainer exec --nv /images/swinvit.sif". With Pyxis, put
# --container-image and --container-mounts into the srun options.
: "${SWINVIT_CONTAINER=}"
: "${SWINVIT_SRUN_OPTIONS=}"

# Overrides for every pretraining job, before those on the command line. For example:
# SWINVIT_OVERRIDES=(data.train=/data/in21k data.exclude=/data/dedup/exclude.txt transfer.tasks.cifar10=/data/cifar10)
SWINVIT_OVERRIDES=()

: "${SWINVIT_RANKS_PER_NODE=}"   # one for each GPU of the allocation, if empty
: "${SWINVIT_MAX_RESTARTS=100}"  # a job also gives up after three restarts that made no progress
: "${SWINVIT_SAVE_SECONDS=300}"  # how long before the time limit to save and leave; a quarter of the limit at most
: "${SWINVIT_LOCAL_DIR=${TMPDIR:-/tmp}}"  # a disk on each node, for compile caches

# Runs at the start of each job, and must leave `swinvit` on PATH. Load modules and set NCCL's variables here.
swinvit_environment() {
  if [[ -z $SWINVIT_CONTAINER ]] && ! command -v swinvit > /dev/null; then
    source "$SWINVIT_SLURM_DIR/../.venv/bin/activate"
  fi
}
