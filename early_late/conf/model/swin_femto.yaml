_target_: early_late.models.paper.swin
label: swin_femto
checkpoint: null
width: 40
depths: [2, 2, 6, 2]
heads: [2, 4, 8, 16]
