# @package _global_
# One epoch over three novels by Jane Austen, byte by byte.
defaults:
  - override /model: gpt_micro
  - override /dataset: text

dataset:
  path: "package:austen"
  train_eval_size: 2048
