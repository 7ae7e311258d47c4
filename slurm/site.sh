# shellcheck shell=bash
# Everything about your cluster. The other scripts read this file; each plain value can also come from the environment.
# A setting that holds options is split at spaces. Write it as an array where a word has a space in it.

# sbatch chooses the partition, account and GPUs before a script runs, so they cannot be set from inside one.
# Run `source slurm/site.sh` in your shell once, and every sbatch picks them up.
# export SBATCH_PARTITION=gpu
# export SBATCH_ACCOUNT=my-project
# export SBATCH_GPUS_PER_NODE=8

# GPU jobs take whole nodes. Where the site forbids --exclusive or --mem=0, set SBATCH_GPUS_PER_NODE above, and use
# the lines below with your nodes' numbers. They take the place of those two options in the scripts' headers.
# export SBATCH_EXCLUSIVE=oversubscribe
# export SBATCH_CPUS_PER_GPU=12
# export SBATCH_MEM_PER_NODE=480G
# SWINVIT_GPU_JOB="--nodes=1 --time=4:00:00"

# sbatch options of the GPU jobs that swinvit submits itself: evaluations, and the stages of a pipeline.
: "${SWINVIT_GPU_JOB=--nodes=1 --exclusive --mem=0 --time=4:00:00}"

# The jobs that need no GPU, such as pack, index and dedup. Where the partition's largest node has fewer cores or less
# memory than is set here, they ask for what it has.
: "${SWINVIT_CPU_PARTITION=}"  # that of the GPU jobs, if empty
: "${SWINVIT_CPU_CORES=16}"
: "${SWINVIT_CPU_MEMORY_GB=64}"
: "${SWINVIT_CPU_JOB=--nodes=1 --time=4:00:00}"  # their other sbatch options

# To run in a container that has swinvit installed, set the first of these for Apptainer, or the second for Pyxis.
# Mount the disks of your data and runs.
# SWINVIT_CONTAINER="apptainer exec --nv --bind /data,/scratch /images/swinvit.sif"
# SWINVIT_SRUN_OPTIONS="--container-image=/images/swinvit.sqsh --container-mounts=/data:/data,/scratch:/scratch"
: "${SWINVIT_CONTAINER=}"
: "${SWINVIT_SRUN_OPTIONS=}"

# Overrides for every pretraining job, before those on the command line. For example:
# SWINVIT_OVERRIDES=(data.train=/data/in21k data.exclude=/data/dedup/exclude.txt transfer.tasks.cifar10=/data/cifar10)
SWINVIT_OVERRIDES=()

: "${SWINVIT_RANKS_PER_NODE=}"   # one for each GPU, if empty
: "${SWINVIT_MAX_RESTARTS=100}"  # a job also gives up after three restarts that made no progress
: "${SWINVIT_SAVE_SECONDS=300}"  # how long before the time limit to save and leave; a quarter of the limit at most
: "${SWINVIT_LOCAL_DIR=${TMPDIR:-/tmp}}"  # a disk on each node, for compile caches

# Runs at the start of each job, and must leave `swinvit` on PATH unless the ranks run in a container. Load modules and
# set NCCL's variables here. Under --export=NONE a job has nothing from your shell, so this must do all of the work.
# With Pyxis too, SWINVIT_CONTAINER is not empty by then.
swinvit_environment() {
  if [[ -z $SWINVIT_CONTAINER ]] && ! command -v swinvit > /dev/null; then
    source "$SWINVIT_SLURM_DIR/../.venv/bin/activate"
  fi
}
