# @package _global_
entry: experiments.dqn:main
environment: CartPole-v1
steps: 15000
explore_steps: 4000   # over which random actions fall from all to 5%
lr: 1e-3
width: 128
batch_size: 64
gamma: 0.99
capacity: 50000
target_every: 100
eval_every: 1000
episodes: 5
checkpoint: {monitor: val_return, mode: max}
