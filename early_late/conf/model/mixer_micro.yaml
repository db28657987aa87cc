_target_: early_late.models.paper.mixer
label: mixer_micro
checkpoint: null
width: 32
depth: 4
patch_size: null  # a 4×4 grid at any image size
