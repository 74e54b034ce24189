# @package _global_
defaults:
  - override /model: wide

model:
  dropout: 0.5
