# @package _global_
# Late stochastic depth for the models that overfit, on the basic recipe.
defaults:
  - paper_basic
  - _self_
  - override /model: vit_base
  - override /schedule: late

dropout:
  kind: stochastic_depth
  rate: ${oc.select:tables.by_model.${model.label},0.1}
tables:
  by_model: {vit_base: 0.4, mixer_b16: 0.2}
