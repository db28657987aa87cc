_target_: early_late.models.paper.vit
label: vit_base
checkpoint: null
width: 768
depth: 12
heads: 12
patch_size: 16
class_token_std: ${oc.select:tables.class_token_std,null}  # the recipe's; null: timm's 1e-6
