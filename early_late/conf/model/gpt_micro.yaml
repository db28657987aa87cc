_target_: early_late.models.gpt.GPT
label: gpt_micro
checkpoint: null
width: 64
depth: 2
heads: 2
