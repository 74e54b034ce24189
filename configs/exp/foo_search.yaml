# @package _global_
# An Optuna search over foo: python -m runner -m +exp=foo_search
defaults:
  - foo
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    n_trials: 12
    n_jobs: 2
    sampler:
      n_startup_trials: 4
    params:
      lr: tag(log, interval(1e-4, 1e-1))
      width: choice(32, 64, 128, 256)
