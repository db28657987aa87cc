# @package _global_
# The one small recipe found in which dropout does not raise early GDE.
# Run it with `sweep study=gradients`; docs/results.md has what that shows and what it does not.
defaults:
  - override /model: resnet_micro

epochs: 2
dataset:
  train_eval_size: 5120
gde:
  batches: 6
  reference_size: 6144
