_target_: early_late.models.paper.convnext
label: convnext_femto
checkpoint: null
widths: [48, 96, 192, 384]
depths: [2, 2, 6, 2]
