name: sgd
lr: 0.3
weight_decay: 1.0e-4
