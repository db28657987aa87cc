# @package _global_
# Early stochastic depth, on the ViT of cifar_late, which five epochs on all of CIFAR-10 leave
# underfitted.
#
# The protocol, whose command is in scripts/reproduce.sh:
# - Each arm takes the best of the learning rates 0.001, 0.002 and 0.004, by its mean validation
#   accuracy over seeds 1100 and 1101. While a best one lies at an edge, the next is added.
# - The test: early, for a quarter of the run, against none. Seeds 100 to 105, on the test split.
defaults:
  - cifar_late
  - _self_
  - override /schedule: early

dataset:
  train_size: null
  train_eval_size: 10000
schedule:
  cutoff_share: 0.25
dropout:
  rate: 0.5
augment:
  crop: true
epochs: 5
eval_every: 5
