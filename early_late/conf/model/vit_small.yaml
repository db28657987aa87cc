_target_: early_late.models.paper.vit
label: vit_small
checkpoint: null
width: 384
depth: 12
heads: 6
patch_size: 16
class_token_std: ${oc.select:tables.class_token_std,null}  # the recipe's; null: timm's 1e-6
