# @package _global_
# A space to search: python -m runner search +exp=foo_search
defaults:
  - foo

hydra:
  sweeper:
    params:
      lr: tag(log, interval(1e-4, 1e-1))
      width: choice(32, 64, 128, 256)
