# @package _global_
# The paper's improved recipe: twice as long, with weaker mixing. Warm-up and cutoff stay at 50.
defaults:
  - paper_basic
  - _self_

epochs: 600
warmup_share: 0.08333333333333333
schedule:
  cutoff_share: 0.08333333333333333
augment:
  mixup: 0.3
  cutmix: 0.3
tables:
  early: {swin_femto: 0.7}
