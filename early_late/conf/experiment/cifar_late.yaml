# @package _global_
# Late stochastic depth, on a ViT that overfits 4,096 images of CIFAR-10. Give dataset.root, a
# folder with train/ and test/. For torchvision's copy, give
# dataset=cifar10 dataset.allow_copies=false.
#
# The protocol, whose commands are in scripts/reproduce.sh:
# - The test: late, from a sixth of the run, against standard. Seeds 100 to 119, on the test split.
# - The control: standard at the best of the rates 0.2, 0.4 and 0.6, by its mean validation
#   accuracy over seeds 1000 to 1002. It meets the same late runs.
# - The figure: study=late, on seeds 100 to 102. Nothing is chosen from it.
defaults:
  - override /model: vit_micro
  - override /dataset: folder
  - override /schedule: late

model:
  width: 64
  depth: 6
dataset:
  train_size: 4096
  allow_copies: true  # the published splits stay as they are
dropout:
  kind: stochastic_depth
  rate: 0.4
optimizer:
  lr: 0.002
augment:
  flip: true
gde:
  enabled: false
epochs: 50
batch_size: 128
eval_every: 50
