# @package _global_
# The paper's GDE curves, on a third of ViT-T's blocks and Tiny ImageNet. Give dataset.root, a
# folder with train/ and val/ in class folders.
#
# The protocol, whose command is in scripts/reproduce.sh:
# - No dropout against standard dropout at 0.1, on seeds 100 to 102.
# - The test: the paired difference in GDE, averaged over the steps 100, 200, ... 500, where the
#   paper has points. The paper's claim is that it is negative.
# - The cosine and the layers only describe. Nothing is chosen from any of it.
defaults:
  - override /model: vit_tiny
  - override /dataset: folder

model:
  depth: 4
  class_token_std: 0.02
dataset:
  image_size: 64
  stream: false
  train_size: 98304  # 48 batches, in any copy of the data
  train_eval_size: 2048
  allow_copies: true  # the published splits stay as they are
epochs: 11
eval_every: 11
batch_size: 2048
max_piece_size: 128
precision: bf16
# The first 504 steps of the paper's warm-up, which reaches 4e-3 in 15,600.
warmup_epochs: 10.5
warmup_from_zero: true
optimizer:
  lr: 1.29e-4
label_smoothing: 0.1
augment:
  crop: true
  flip: true
  mixup: 0.8
  cutmix: 1.0
gde:
  every: 50
  batches: 8
  reference_size: 24576
  by_layer: true
