#!/bin/bash
# job.sh [--scripts=FOLDER] gpu|cpu ARGUMENT...: runs `swinvit ARGUMENT...` in this allocation, and requeues the job if
# that will help. With `gpu` there is one rank for each GPU. srun starts the ranks itself, so signals reach them with no
# launcher between. Slurm runs a copy of this file, so --scripts or SWINVIT_SLURM_DIR says where the others lie.

# Exit statuses, besides USER_ERROR of common.sh.
readonly FAILED=1
readonly OUTAGE=69      # remote storage has stopped answering
readonly STOPPED=75     # left early as it was asked to, and the same command continues
readonly TIMED_OUT=124  # from `timeout`
readonly SIGNALLED=128  # plus the number of the signal that ended the process
readonly KILLED=$((SIGNALLED + $(kill -l KILL)))
readonly ENDED_BY_WARNING=$((SIGNALLED + $(kill -l USR1)))

readonly FAILURE_GRACE_SECONDS=20  # once a rank has failed, the others get this long to say what they saw
readonly LAST_RANK_SECONDS=3600    # once a rank has succeeded, rank 0 may still be writing results or a report
readonly FIRST_PORT=10000 PORTS=20000  # below the range from which Linux picks the ports of outgoing connections

# What srun runs as each rank. It is text, since a container need not see this folder. Some container images set
# LOCAL_WORLD_SIZE, which would make ranks divide cores that srun has divided already.
# shellcheck disable=SC2016
readonly RANK_SCRIPT='
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
unset LOCAL_WORLD_SIZE
exec "$@"'

# ---- The command ----

# Sets swinvit's `arguments`, and `command`, which is the name of the command among them.
read_command() {
  arguments=("$@")
  command=$1
  if [[ $1 == pretrain ]]; then
    arguments=("${@:1:2}" "${SWINVIT_OVERRIDES[@]}" "${@:3}")
  elif [[ $1 == run-stage ]]; then
    command=$6  # a pipeline's job is `run-stage OUT NAME LENGTH -- COMMAND ...`
  fi
  if [[ -n $SLURM_ARRAY_TASK_ID ]]; then
    arguments+=("--part=$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT")
  fi
}

own_job() {
  if [[ -n $SLURM_ARRAY_TASK_ID ]]; then
    echo "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"  # the last task's own number stands for the whole array
  else
    echo "$SLURM_JOB_ID"
  fi
}

# ---- Ranks, GPUs and cores ----

nodes_have_gpus() {
  [[ $(on_this_cluster sinfo --noheader --nodes="$SLURM_JOB_NODELIST" --format=%G) == *gpu* ]]
}

# Sets `nodes`, and the `gpus` and `ranks` of each node.
count_ranks() {
  local description
  nodes=1 gpus=0 ranks=1
  if [[ $kind == cpu ]]; then
    return
  fi
  require_numbers SWINVIT_RANKS_PER_NODE
  nodes=$SLURM_JOB_NUM_NODES
  description=$(describe_job "$job") || exit $FAILED
  gpus=$(gpus_per_node "$description")
  if [[ -z $gpus ]]; then
    refuse "The GPUs of this job are not spread evenly over its nodes. Ask for them with --gpus-per-node."
  fi
  if [[ -n $SWINVIT_RANKS_PER_NODE ]]; then
    ranks=$SWINVIT_RANKS_PER_NODE
  elif ((gpus > 0)); then
    ranks=$gpus
  elif nodes_have_gpus; then
    refuse "This job has no GPU. Set SBATCH_GPUS_PER_NODE in $site and source that file," \
      "or pass --gpus-per-node to sbatch. To run on CPUs, set SWINVIT_RANKS_PER_NODE."
  else
    echo "These nodes have no GPUs, so each runs one rank on its CPUs."
  fi
}

# Sets `cores`, which each rank gets.
count_cores() {
  local node_cores
  # The variable looks like `72(x2),36`.
  node_cores=$(tr , '\n' <<< "$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | head -n 1)
  cores=$((node_cores / ranks))
  if ((cores == 0)); then
    refuse "This job has too few cores: $node_cores on a node, for $ranks ranks." \
      "Set SBATCH_CPUS_PER_GPU in $site and source that file, or pass --cpus-per-gpu to sbatch."
  fi
}

# Sets `layout`, the options by which srun places the ranks.
choose_layout() {
  # sbatch leaves its own request in these, and srun would add it to the one below.
  unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_CPUS_PER_GPU
  unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_SOCKET
  layout=(--nodes="$nodes" --ntasks=$((nodes * ranks)) --ntasks-per-node="$ranks" --cpus-per-task="$cores")
  # A step does not get the GPUs that came with a whole node unless it asks. No rank is bound to its own GPU, because
  # NCCL copies directly only between GPUs that both ranks can see.
  if ((gpus > 0)) && ! asks_for_gpus "${site_options[@]}"; then
    layout+=(--gpus-per-node="$gpus")
  fi
}

# ---- Containers ----

uses_pyxis() {
  read_words SWINVIT_SRUN_OPTIONS
  has_option '--container-(image|name)' "${words[@]}" || [[ -n $PYXIS_CONTAINER_IMAGE$PYXIS_CONTAINER_NAME ]]
}

# shows_working_directory MOUNTS: whether one of Pyxis's mounts shows this folder under the name that it has outside.
shows_working_directory() {
  local mounts mount source target
  IFS=, read -r -a mounts <<< "$1"
  for mount in "${mounts[@]}"; do
    IFS=: read -r source target _ <<< "$mount"
    if [[ ${target:-$source} == "$source" && $PWD/ == "${source%/}"/* ]]; then
      return 0
    fi
  done
  return 1
}

# Pyxis starts in the image's own folder, where a run would be deleted with the container.
share_working_directory_with_pyxis() {
  local mounts
  if has_option --container-workdir "${site_options[@]}" || [[ -n $PYXIS_CONTAINER_WORKDIR ]]; then
    return
  fi
  site_options+=("--container-workdir=$PWD")
  mounts=$(option_value --container-mounts --container-mounts "${site_options[@]}")
  mounts=${mounts:-$PYXIS_CONTAINER_MOUNTS}
  if shows_working_directory "$mounts"; then
    return
  fi
  # Pyxis splits mounts at commas and colons, and writes them unescaped into a shell script.
  if [[ $PWD == *[[:space:],:\$\`\"\\]* ]]; then
    refuse "Pyxis cannot mount $PWD, because of a character in its name." \
      "Add a folder above it to --container-mounts in SWINVIT_SRUN_OPTIONS, in $site."
  fi
  # The site's mounts are repeated, because only the last such option reaches the nodes.
  site_options+=("--container-mounts=${mounts:+$mounts,}$PWD:$PWD")
}

refuse_clean_environment() {
  if ((nodes * ranks > 1)) && [[ ${container[0]##*/} =~ ^(apptainer|singularity)$ ]] &&
    has_option '(--cleanenv|--containall|--compat|-e|-C)$' "${container[@]}"; then
    refuse "This container would hide RANK and MASTER_ADDR from the ranks." \
      "Remove --cleanenv, --containall, --compat, -e and -C from SWINVIT_CONTAINER, in $site."
  fi
}

# Sets `container`, the command that each rank runs inside.
prepare_container() {
  cd -P . || exit $USER_ERROR  # a symbolic link on the way here may lead nowhere inside a container
  if uses_pyxis; then
    share_working_directory_with_pyxis
  fi
  read_words SWINVIT_CONTAINER
  container=("${words[@]}")
  if ((${#container[@]})); then
    refuse_clean_environment
    export SWINVIT_IN_CONTAINER=true  # swinvit then refuses to write a run where it would be lost
  fi
}

# ---- What the ranks are told ----

load_environment() {
  if uses_pyxis; then
    : "${SWINVIT_CONTAINER:=env}"  # changes nothing for a rank, but tells swinvit_environment that there is a container
  fi
  if ! swinvit_environment; then
    refuse "swinvit_environment failed. Make that function of $site put swinvit on PATH."
  fi
  if [[ -z $SWINVIT_CONTAINER ]] && ! command -v swinvit > /dev/null; then
    refuse "swinvit is not on this job's PATH. Make swinvit_environment, in $site, put it there."
  fi
}

# Exports the time by which to save and leave, and sets `time_limit`, which ends a command that has nothing to save.
set_deadline() {
  local now end margin
  time_limit=()
  now=$(date +%s)
  end=$(job_field "$job" %e)
  if [[ ! $end =~ ^[0-9]+$ ]]; then
    return
  fi
  margin=$(((end - now) / 4))
  if ((margin > SWINVIT_SAVE_SECONDS)); then
    margin=$SWINVIT_SAVE_SECONDS
  fi
  export SWINVIT_DEADLINE=$((end - margin))
  if [[ $kind == cpu ]]; then  # pack, index and dedup continue from whatever a kill leaves
    time_limit=(timeout --foreground $((SWINVIT_DEADLINE - now)))
  fi
}

export_rank_variables() {
  MASTER_ADDR=$(on_this_cluster scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  export MASTER_ADDR
  # Neighbouring jobs and restarts of one job get different ports, since a port stays taken for a while.
  export MASTER_PORT=$((FIRST_PORT + (SLURM_JOB_ID * 7 + restarts) % PORTS))
  export SWINVIT_STOPPED_STATUS=$STOPPED
  export TRITON_CACHE_DIR=$SWINVIT_LOCAL_DIR/swinvit-$UID/triton
  export TORCHINDUCTOR_CACHE_DIR=$SWINVIT_LOCAL_DIR/swinvit-$UID/inductor
}

# ---- Running the ranks ----

start_ranks() {
  local options rank
  # Without --export=ALL, srun would repeat the job's own --export, and drop all that this script has set.
  options=("${layout[@]}" --export=ALL --wait="$LAST_RANK_SECONDS" --kill-on-bad-exit=0 "${site_options[@]}")
  rank=(bash -c "$RANK_SCRIPT" rank)
  if [[ -n $SLURM_CLUSTERS ]]; then
    rank+=(env "SLURM_CLUSTERS=$SLURM_CLUSTERS")  # srun must not see it, but the jobs that training submits must
  fi
  rank+=("${time_limit[@]}" "${container[@]}" swinvit "${arguments[@]}")
  on_this_cluster srun "${options[@]}" "${rank[@]}"
}

# Copies srun's messages up to the first that tells of a failed rank, and returns that rank's status.
copy_until_failure() {
  local line failure='srun: error: .*: tasks? [0-9,-]+: (Exited with exit code ([0-9]+))?'
  while IFS= read -r line; do
    printf '%s\n' "$line"
    if [[ $line =~ $failure ]]; then
      return "${BASH_REMATCH[2]:-$KILLED}"
    fi
  done
  printf '%s' "$line"
}

kill_ranks() {
  local step
  for step in $(on_this_cluster squeue --noheader --steps --jobs="$job" --format=%i | grep '\.[0-9]*$'); do
    on_this_cluster scancel --signal=KILL "$step"
  done
}

# Reads srun's messages, and ends the ranks that outlive a failed one. srun cannot do that itself: --wait also counts
# from a success, and --kill-on-bad-exit gives no time to explain. Returns the job's status, or 0 if srun knows better.
watch_ranks() {
  local first_failure
  trap '' TERM USR1
  copy_until_failure
  first_failure=$?
  timeout $FAILURE_GRACE_SECONDS cat
  if (($? == TIMED_OUT)); then
    echo "Ending the ranks that still run $FAILURE_GRACE_SECONDS s after the first one failed."
    kill_ranks
    cat
    return $first_failure
  fi
  # A status that gives a reason comes before the crashes that it causes in other ranks.
  if ((first_failure == FAILED || first_failure == KILLED)); then
    return 0
  fi
  return $first_failure
}

# Sets `status`.
run_ranks() {
  local step
  (
    trap : TERM USR1
    set -o pipefail
    { start_ranks 2>&1 >&3 | watch_ranks >&2; } 3>&1
  ) &
  step=$!
  while kill -0 $step 2> /dev/null; do
    wait $step  # a trapped signal ends this early
  done
  wait $step
  status=$?
}

pass_on_warning() {
  warned=true
  on_this_cluster scancel --signal=USR1 "$job"
}

# ---- Requeueing ----

# A command that has nothing to save is simply ended by its deadline, or by the warning.
was_interrupted() {
  ((status == TIMED_OUT || status == ENDED_BY_WARNING)) || { $warned && ((status > SIGNALLED)); }
}

another_start_would_help() {
  case $status in
    0 | "$USER_ERROR") return 1 ;;
    "$STOPPED" | "$OUTAGE") return 0 ;;
    # Training counts its own fruitless restarts. Any other command that fails would most likely fail again.
    *) [[ $command == pretrain ]] ;;
  esac
}

requeue() {
  # After scancel, and where Slurm requeues the job by itself, its state is no longer RUNNING.
  if [[ $(job_field "$job" %T) != RUNNING ]]; then
    return
  fi
  if ((restarts >= SWINVIT_MAX_RESTARTS)); then
    say_giving_up
    return
  fi
  echo "Requeueing after exit status $status."
  patiently scontrol requeue "$job"
}

say_giving_up() {
  echo "Giving up after $restarts restarts. Raise SWINVIT_MAX_RESTARTS, or submit the job again." >&2
}

main() {
  if [[ $1 == --scripts=* ]]; then
    export SWINVIT_SLURM_DIR=${1#*=}
    shift
  fi
  site=$SWINVIT_SLURM_DIR/site.sh
  job=$(own_job)
  restarts=${SLURM_RESTART_COUNT:-0}
  warned=false
  source "$SWINVIT_SLURM_DIR/common.sh" || exit $FAILED
  trap pass_on_warning USR1  # --signal=B:USR1@N warns only this script
  # shellcheck source=site.sh
  source "$site"
  if ((restarts > SWINVIT_MAX_RESTARTS)); then
    say_giving_up
    exit $FAILED
  fi
  load_environment

  kind=$1
  read_command "${@:2}"
  read_words SWINVIT_SRUN_OPTIONS
  site_options=("${words[@]}")
  count_ranks
  count_cores
  choose_layout
  prepare_container
  set_deadline
  export_rank_variables

  echo "Job $job, start $((restarts + 1)), $(date): $nodes x $ranks ranks on $SLURM_JOB_NODELIST." \
    "GPUs a node: $gpus. Cores a rank: $cores."
  trap : TERM  # the ranks get it too, and need time to save
  if $warned; then
    status=$STOPPED
  else
    run_ranks
  fi
  if was_interrupted; then
    status=$STOPPED
  fi
  if another_start_would_help; then
    requeue
  fi
  exit $status
}

main "$@"
