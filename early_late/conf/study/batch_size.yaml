# Does the gain hold at other batch sizes? As in the paper, the learning rate scales along.
key: batch_size
values: [64, 128, 256, 512]
scale_lr: true
skip_unfit: true
