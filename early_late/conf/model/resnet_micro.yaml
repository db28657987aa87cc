_target_: early_late.models.paper.resnet
label: resnet_micro
checkpoint: null
widths: [8, 16, 32, 64]
