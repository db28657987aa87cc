_target_: early_late.models.zoo.from_timm
label: null
checkpoint: null
name: ???
pretrained: false
