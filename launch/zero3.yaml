# DeepSpeed ZeRO-3 on one machine, with GPUs or without. Pass --num_processes for another number of ranks.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
num_machines: 1
num_processes: 2
mixed_precision: "no" # leaves the choice to train.precision
use_cpu: false
