# @package _global_
dataset:
  name: table
  test_fraction: 0.3

# Chosen from the size of the set, so that a small one gets enough steps.
epochs: null
batch_size: null
