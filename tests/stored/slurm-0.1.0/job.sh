#!/bin/bash
# job.sh gpu|cpu ARGUMENT...: runs `swinvit ARGUMENT...` in this allocation, and requeues the job if that will help.
# With `gpu` there is one rank for each GPU. srun starts the ranks itself, so signals reach them with no launcher between.
set -u
source "$SWINVIT_SLURM_DIR/site.sh"
swinvit_environment || exit 2

readonly USER_ERROR=2 STOPPED=75 TIMED_OUT=124
kind=$1
shift
if [[ $1 == pretrain ]]; then
  set -- "${@:1:2}" ${SWINVIT_OVERRIDES[@]+"${SWINVIT_OVERRIDES[@]}"} "${@:3}"
fi
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  set -- "$@" "--part=$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # the last task's own number stands for the whole array
else
  job=$SLURM_JOB_ID
fi

restarts=${SLURM_RESTART_COUNT:-0}
if ((restarts > SWINVIT_MAX_RESTARTS)); then
  echo "Giving up after $restarts restarts. Raise SWINVIT_MAX_RESTARTS, or submit the job again." >&2
  exit 1
fi

# Slurm numbers the node's GPUs in the allocation from 0 in CUDA_VISIBLE_DEVICES.
visible=${CUDA_VISIBLE_DEVICES:-}
gpus=${SLURM_GPUS_ON_NODE:-$(tr ',' '\n' <<< "$visible" | grep -c '[0-9]')}
nodes=1 ranks=1
if [[ $kind == gpu ]]; then
  nodes=$SLURM_JOB_NUM_NODES
  ranks=${SWINVIT_RANKS_PER_NODE:-$gpus}
  if ((ranks == 0)) && [[ $(sinfo --noheader --nodes="$SLURM_JOB_NODELIST" --format=%G) != *gpu* ]]; then
    echo "These nodes have no GPUs, so each runs one rank on its CPUs."
    ranks=1
  elif ((ranks == 0)); then
    echo "This job has no GPU. Set SBATCH_GPUS_PER_NODE in $SWINVIT_SLURM_DIR/site.sh and source that file," \
      "or pass --gpus-per-node to sbatch. To run on CPUs, set SWINVIT_RANKS_PER_NODE." >&2
    exit $USER_ERROR
  fi
fi
cores=$(tr ',' '\n' <<< "$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | head -n 1)

now=$(date +%s)
limit=()
if end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e) && [[ $end =~ ^[0-9]+$ ]]; then
  margin=$(((end - now) / 4))
  export SWINVIT_DEADLINE=$((end - (margin < SWINVIT_SAVE_SECONDS ? margin : SWINVIT_SAVE_SECONDS)))
  # pack, index and dedup have nothing to save: they continue from whatever a kill leaves.
  [[ $kind == cpu ]] && limit=(timeout --foreground $((SWINVIT_DEADLINE - now)))
fi
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((10000 + (SLURM_JOB_ID * 7 + restarts) % 20000)) SWINVIT_STOPPED_STATUS=$STOPPED
cache=$SWINVIT_LOCAL_DIR/swinvit-$UID
export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor

echo "Job $job, start $((restarts + 1)), $(date): $nodes x $ranks ranks on $SLURM_JOB_NODELIST"
trap 'scancel --signal=USR1 "$job"' USR1  # --signal=B:USR1@N warns only this script
trap : TERM                               # the ranks get it too, and need time to save
# The site's options and container command are split into words on purpose.
srun --nodes="$nodes" --ntasks=$((nodes * ranks)) --ntasks-per-node="$ranks" \
  --cpus-per-task=$((cores > ranks ? cores / ranks : 1)) --wait=20 --kill-on-bad-exit=0 $SWINVIT_SRUN_OPTIONS \
  bash -c 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"' rank \
  ${limit[@]+"${limit[@]}"} $SWINVIT_CONTAINER swinvit "$@" &
step=$!
while kill -0 $step 2> /dev/null; do wait $step; done  # a trapped signal ends `wait` early
wait $step
status=$?
((status == TIMED_OUT)) && status=$STOPPED

# After scancel, and where Slurm requeues the job by itself, its state is no longer RUNNING.
if ((status != 0 && status != USER_ERROR)) && [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
  # Training counts its own fruitless restarts. Any other command that fails would most likely fail again.
  if ((restarts < SWINVIT_MAX_RESTARTS)) && [[ $status == "$STOPPED" || " $* " == *" pretrain "* ]]; then
    echo "Requeueing after exit status $status."
    scontrol requeue "$job"
  fi
fi
exit $status
