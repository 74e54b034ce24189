defaults:
  - train
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: 0.1,0.2
