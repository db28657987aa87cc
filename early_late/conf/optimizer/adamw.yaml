name: adamw
lr: 4.0e-3
weight_decay: 0.05
