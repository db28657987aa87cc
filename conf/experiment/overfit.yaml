# @package _global_
# A wide MLP on few images: the regime for late dropout.
defaults:
  - override /schedule: late

model:
  width: 256
  depth: 3
dataset:
  train_size: 5000
dropout:
  rate: 0.3
epochs: 50
batch_size: 128
