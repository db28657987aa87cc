defaults:
  - mlp
  - _self_

width: 256
depth: 3
