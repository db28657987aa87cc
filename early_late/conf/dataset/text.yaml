# @package _global_
defaults:
  - override /model: gpt_micro

dataset:
  name: text
  test_fraction: 0.1
  train_eval_size: 4096

epochs: null  # one, or more for a small text
batch_size: 32
eval_every: null
