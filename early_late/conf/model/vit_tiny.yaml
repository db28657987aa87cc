_target_: early_late.models.paper.vit
label: vit_tiny
checkpoint: null
width: 192
depth: 12
heads: 3
patch_size: 16
class_token_std: ${oc.select:tables.class_token_std,null}  # the recipe's; null: timm's 1e-6
