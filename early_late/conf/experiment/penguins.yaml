# @package _global_
# Softmax regression on the Palmer penguins, which ship with the package.
defaults:
  - override /model: linear
  - override /dataset: table
  - override /schedule: none

dataset:
  path: "package:penguins.csv"
  target: species
  features: [bill_length_mm, flipper_length_mm]
dropout:
  kind: input
optimizer:
  lr: 0.05
