# @package _global_
# The basic recipe with stochastic depth.
defaults:
  - paper_basic
  - _self_

dropout:
  kind: stochastic_depth
tables:
  early: {vit_tiny: 0.5, mixer_s32: 0.7, swin_femto: 0.5, convnext_femto: 0.5}
