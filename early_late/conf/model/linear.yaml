_target_: early_late.models.small.MLP
label: linear
checkpoint: null
depth: 0  # softmax regression
