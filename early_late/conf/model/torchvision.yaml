_target_: early_late.models.zoo.from_torchvision
label: null
checkpoint: null
name: ???
pretrained: false
