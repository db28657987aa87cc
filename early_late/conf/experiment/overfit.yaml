# @package _global_
# A wide MLP on few images: the regime for late dropout.
defaults:
  - override /model: mlp_wide
  - override /schedule: late

dataset:
  train_size: 5000
dropout:
  rate: 0.3
epochs: 50
batch_size: 128
