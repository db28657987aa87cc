# The default recipe. docs/keys.md lists every key.
defaults:
  - schema
  - _self_
  - model: mlp
  - dataset: fashion14
  - task: null
  - optimizer: adamw
  - schedule: early
  - study: cutoff
  - adapted: null  # chosen by early_late/config/adapted.py, for pretrained weights and for tables
  - experiment: null
  - override hydra/launcher: joblib

epochs: 12
batch_size: 256
seed: 0

dropout:
  rate: 0.1
