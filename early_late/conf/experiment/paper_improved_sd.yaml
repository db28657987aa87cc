# @package _global_
# The improved recipe with stochastic depth.
defaults:
  - paper_improved
  - _self_

dropout:
  kind: stochastic_depth
tables:
  # For ViT-T the paper says 0.7, and the README of its code says 0.5.
  early: {vit_tiny: 0.7, swin_femto: 0.5, convnext_femto: 0.5}
