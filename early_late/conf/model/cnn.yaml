_target_: early_late.models.small.CNN
label: cnn
checkpoint: null
width: 16  # channels of the first convolution
hidden: 64
