_target_: early_late.models.paper.vit
label: vit_micro
checkpoint: null
width: 32
depth: 4
heads: 2
patch_size: null  # a 4×4 grid at any image size
