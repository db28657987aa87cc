# @package _global_
# Your own data: dataset._target_=my_file.load, with options as in +dataset.length=64.
dataset:
  _target_: ???
  # If your function has an argument of one of these names, its own default stays in place.
  image_size: null
  channels: null
  crop_fraction: null
  header: null
  separator: null
  decimal: null
  skip_rows: null
  encoding: null
  context: null

# Chosen from the size of the set, so that a small one gets enough steps.
epochs: null
batch_size: null
eval_every: null
