# shellcheck shell=bash
# What job.sh and submit.sh share. Neither uses `set -u`, under which `module load` and `conda activate` can fail.

readonly USER_ERROR=2  # the exit status of a mistake that running again would not mend
readonly QUERY_ATTEMPTS=3 QUERY_PAUSE_SECONDS=10

# ---- Settings and options ----

refuse() {
  echo "Error: $*" >&2
  exit $USER_ERROR
}

# require_numbers NAME...: refuses a setting that is neither empty nor a whole number above zero.
require_numbers() {
  local name
  for name in "$@"; do
    if [[ ! ${!name} =~ ^([1-9][0-9]*)?$ ]]; then
      refuse "$name is '${!name}'. Set it to a whole number above zero, with no unit, in $SWINVIT_SLURM_DIR/site.sh."
    fi
  done
}

# read_words NAME: puts a setting into the array `words`. A string is split at spaces, and an array is kept as it is.
read_words() {
  local items="$1[@]"
  if [[ $(declare -p "$1" 2> /dev/null) == "declare -a"* ]]; then
    words=("${!items}")
  else
    read -r -d '' -a words <<< "${!1}" || true
  fi
}

# has_option PATTERN WORD...: whether one of the words begins with a match of the regular expression.
has_option() {
  local pattern="^($1)" word
  for word in "${@:2}"; do
    if [[ $word =~ $pattern ]]; then
      return 0
    fi
  done
  return 1
}

# option_value LONG SHORT WORD...: prints the last value that the words give to an option, in any of its spellings.
option_value() {
  local long=$1 short=$2 previous='' value='' word
  for word in "${@:3}"; do
    if [[ $previous == "$long" || $previous == "$short" ]]; then
      value=$word
    elif [[ $word == "$long="* ]]; then
      value=${word#*=}
    elif [[ $word == "$short"?* ]]; then
      value=${word#"$short"}
    fi
    previous=$word
  done
  printf '%s' "$value"
}

# asks_for_gpus WORD...: whether these options of sbatch or srun do.
asks_for_gpus() {
  has_option '--gpus|-G|--tres-per-task=.*gpu' "$@" || [[ $(option_value --gres --gres "$@") == *gpu* ]]
}

# ---- Questions to Slurm ----

# Runs a Slurm command on the cluster that this job runs on, whichever clusters new jobs may go to.
on_this_cluster() {
  env -u SLURM_CLUSTERS "$@"
}

# The same, but it tries again, since a busy controller drops requests.
patiently() {
  local attempt
  for ((attempt = 1; attempt < QUERY_ATTEMPTS; attempt++)); do
    if on_this_cluster "$@"; then
      return
    fi
    sleep $QUERY_PAUSE_SECONDS
  done
  on_this_cluster "$@"
}

# job_field JOB FORMAT: prints one of squeue's fields, or nothing where the job has no such setting.
job_field() {
  SLURM_TIME_FORMAT=%s patiently squeue --noheader --jobs="$1" --format="$2" | sed 's/^(null)$//'
}

# describe_job JOB: prints the description that the functions below read.
describe_job() {
  patiently scontrol --details show job "$1"
}

# gpus_held DESCRIPTION: prints how many GPUs the job holds on a node. Nodes that differ give a line each, fewest first.
gpus_held() {
  # The lines look like `Nodes=n[1-2] CPU_IDs=0-31 Mem=1024 GRES=gpu:a100:2(IDX:0-1)`.
  awk '
    $1 ~ /^Nodes=/ {
      sub(/.*GRES=/, "")
      gsub(/\([^)]*\)/, "")
      total = 0
      for (i = split($0, kinds, ","); i > 0; i--) {
        last = split(kinds[i], parts, ":")
        if (parts[1] == "gpu") total += parts[last]
      }
      print total
    }' <<< "$1" | sort -nu
}

# gpu_request DESCRIPTION UNIT: prints `[TYPE:]COUNT`, if the job asked for GPUs by that unit: Node, Job or Task.
gpu_request() {
  # Slurm's versions write `TresPerNode=gres:gpu:a100:2` and `TresPerTask=cpu=4,gres/gpu:a100=2`.
  sed -n "s|^ *TresPer$2=.*gres[:/]gpu[:=]\([^, ]*\).*|\1|p" <<< "$1" | tr '=' ':'
}

# gpu_type DESCRIPTION: prints the type of GPU that the job asked for, if any.
gpu_type() {
  local unit request
  for unit in Node Job Task; do
    request=$(gpu_request "$1" $unit)
    if [[ ${request%%:*} == *[!0-9]* ]]; then
      echo "${request%%:*}"
      return
    fi
  done
}

# gpus_per_node DESCRIPTION: prints how many GPUs the job uses on each node, or nothing if its nodes differ in that.
# It uses all that it holds, unless it asked for fewer: a whole node comes with all of its GPUs.
gpus_per_node() {
  local held fewest nodes per_node in_all
  held=$(gpus_held "$1")
  fewest=$(head -n 1 <<< "$held")
  nodes=$(sed -n 's/^ *NumNodes=\([0-9]*\).*/\1/p' <<< "$1")
  per_node=$(gpu_request "$1" Node | sed 's/.*://')
  in_all=$(gpu_request "$1" Job | sed 's/.*://')
  if [[ $per_node =~ ^[0-9]+$ ]]; then
    echo "$per_node"
  elif [[ $in_all =~ ^[0-9]+$ ]]; then
    if ((in_all % nodes == 0 && in_all / nodes <= fewest)); then
      echo $((in_all / nodes))
    fi
  elif [[ $held == "$fewest" ]]; then
    echo "$held"
  fi
}
