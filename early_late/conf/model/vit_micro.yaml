_target_: early_late.models.paper.vit
label: vit_micro
checkpoint: null
width: 32
depth: 4
heads: 2
patch_size: null  # a 4×4 grid at any image size
class_token_std: ${oc.select:tables.class_token_std,null}  # the recipe's; null: timm's 1e-6
