# Plain data parallelism on one machine. Pass --num_processes for another number of ranks.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no" # leaves the choice to train.precision
use_cpu: false
