# @package _global_
# The paper's improved recipe: twice as long, with weaker mixing.
defaults:
  - paper_basic
  - _self_

epochs: 600
augment:
  mixup: 0.3
  cutmix: 0.3
tables:
  early: {swin_femto: 0.7}
