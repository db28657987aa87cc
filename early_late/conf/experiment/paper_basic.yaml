# @package _global_
# The paper's basic ImageNet recipe, with dropout. Warm-up and cutoff stay at 50 epochs in any run.
defaults:
  - override /model: vit_tiny
  - override /dataset: imagenet

epochs: 300
batch_size: 4096
max_piece_size: 128
precision: tf32
warmup_epochs: 50
warmup_from_zero: true
label_smoothing: 0.1
schedule:
  cutoff_epoch: 50
optimizer:
  lr: 4.0e-3
  weight_decay: 0.05
augment:
  crop: true
  flip: true
  randaugment: 9
  paper_randaugment: true
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
dataset:
  train_eval_size: 50000
gde:
  reference_size: 131072
dropout:
  rate: ${oc.select:tables.${schedule.name}.${model.label},0.1}

tables:
  class_token_std: 0.02  # for the ViTs
  # The paper's rates, by schedule and model, where they are not 0.1.
  early: {swin_femto: 0.5}
