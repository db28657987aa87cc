_target_: early_late.models.small.MLP
label: mlp
checkpoint: null
width: 32
depth: 6  # hidden layers
