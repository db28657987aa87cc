# Needs dataset.root, with train/ and val/ in class folders.
name: imagenet
image_size: 224
crop_fraction: 0.875
stream: true
paper_augmentation: true
allow_copies: true  # the published splits stay as they are
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
