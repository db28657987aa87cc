_target_: early_late.models.paper.mixer
label: mixer_s32
checkpoint: null
width: 512
depth: 8
patch_size: 32
