_target_: early_late.models.paper.mixer
label: mixer_b16
checkpoint: null
width: 768
depth: 12
patch_size: 16
