defaults:
  - submitit_slurm_keys
  - _self_

_target_: hydra_plugins.exact_runner.Slurm
wait: true             # false: submit, and return at once
runs_per_job: 1        # so many runs side by side in one allocation
timeout_min: 240
signal_delay_s: 120    # the warning before the time limit, on which a job saves and requeues itself
max_num_timeout: 1000  # Hydra's default of 0 never requeues
additional_parameters:
  requeue: true
