#!/bin/bash
# submit.sh gpu|cpu [SBATCH OPTION...] -- ARGUMENT...: submits `swinvit ARGUMENT...` and prints the job's number.
# With SWINVIT_PARENT_JOB set, a GPU job goes where that job runs.
# Of two options that set the same thing, sbatch takes the later, and it takes an option before an SBATCH_ variable.
set -e
SWINVIT_SLURM_DIR=$(cd "$(dirname "$0")" && pwd)
export SWINVIT_SLURM_DIR
source "$SWINVIT_SLURM_DIR/common.sh"
source "$SWINVIT_SLURM_DIR/site.sh"

# inherit OPTION FORMAT: adds the option to `defaults`, with the parent job's value of that field of squeue.
inherit() {
  local value
  value=$(job_field "$SWINVIT_PARENT_JOB" "$2")
  if [[ -n $value ]]; then
    defaults+=("$1=$value")
  fi
}

inherit_gpus() {
  local description count type
  description=$(describe_job "$SWINVIT_PARENT_JOB")
  count=$(gpus_per_node "$description")
  type=$(gpu_type "$description")
  if ((count > 0)); then
    defaults+=("--gpus-per-node=${type:+$type:}$count")
  fi
}

follow_parent_job() {
  defaults+=(--export=ALL)  # the parent's environment is already the one that its own --export chose
  inherit --account %a
  local partition
  partition=$(option_value --partition -p "${chosen[@]}")
  if [[ -n $partition && $partition != "$(job_field "$SWINVIT_PARENT_JOB" %P)" ]]; then
    return  # the rest belongs to the parent's partition, and may not exist in another
  fi
  inherit --partition %P
  inherit --qos %q
  inherit --constraint %f
  inherit --reservation %v
  if ! asks_for_gpus "${chosen[@]}"; then
    inherit_gpus
  fi
}

forget_gpu_variables() {
  unset SBATCH_GPUS SBATCH_GPUS_PER_NODE SBATCH_GPUS_PER_TASK SBATCH_TRES_PER_TASK SBATCH_GPU_BIND SBATCH_TRES_BIND
  if [[ $SBATCH_GRES == *gpu* ]]; then
    unset SBATCH_GRES
  fi
}

prepare_gpu_job() {
  if [[ -n $SWINVIT_PARENT_JOB ]]; then
    follow_parent_job
  fi
  if asks_for_gpus "${defaults[@]}" "${chosen[@]}"; then
    forget_gpu_variables  # sbatch would try to meet both requests
  fi
}

# Prints the cores and the megabytes of the largest node that the job can go to.
largest_node() {
  local partition
  partition=$(option_value --partition -p "${defaults[@]}" "${chosen[@]}")
  partition=${partition:-$SBATCH_PARTITION}
  # sinfo marks the default partition with a star.
  sinfo --noheader --exact --format='%P %c %m' ${partition:+"--partition=$partition"} |
    awk -v named="$partition" 'NF == 3 && (named != "" || $1 ~ /\*$/) { print $2 + 0, $3 + 0 }' |
    sort -k 1,1n -k 2,2n |
    tail -n 1
}

# at_most NUMBER [LIMIT]
at_most() {
  if [[ -n $2 ]] && (($2 < $1)); then
    echo "$2"
  else
    echo "$1"
  fi
}

ask_for_cores_and_memory() {
  local node_cores node_megabytes
  require_numbers SWINVIT_CPU_CORES SWINVIT_CPU_MEMORY_GB
  read -r node_cores node_megabytes <<< "$(largest_node)"
  if [[ -n $SWINVIT_CPU_CORES ]]; then
    defaults+=("--cpus-per-task=$(at_most "$SWINVIT_CPU_CORES" "$node_cores")")
  fi
  if [[ -n $SWINVIT_CPU_MEMORY_GB ]] && ! has_option '--mem(=|$|-per)' "${chosen[@]}"; then
    defaults+=("--mem=$(at_most $((SWINVIT_CPU_MEMORY_GB * 1024)) "$node_megabytes")M")
  fi
}

prepare_cpu_job() {
  # The site's SBATCH_ variables describe its GPU jobs.
  forget_gpu_variables
  unset SBATCH_EXCLUSIVE SBATCH_CPUS_PER_GPU SBATCH_MEM_PER_GPU
  if [[ -n $SWINVIT_CPU_PARTITION ]]; then
    unset SBATCH_QOS SBATCH_CONSTRAINT SBATCH_RESERVATION
    defaults+=("--partition=$SWINVIT_CPU_PARTITION")
  fi
  ask_for_cores_and_memory
}

kind=$1
shift
defaults=(--parsable --requeue --open-mode=append)
read_words "SWINVIT_${kind^^}_JOB"
chosen=("${words[@]}")
while (($#)) && [[ $1 != -- ]]; do
  chosen+=("$1")
  shift
done

if [[ $kind == gpu ]]; then
  prepare_gpu_job
else
  prepare_cpu_job
fi
unset SWINVIT_PARENT_JOB
# The folder is an argument because --export=NONE would drop a variable.
exec sbatch "${defaults[@]}" "${chosen[@]}" "$SWINVIT_SLURM_DIR/job.sh" "--scripts=$SWINVIT_SLURM_DIR" "$kind" "${@:2}"
