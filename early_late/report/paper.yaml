# The results of Liu et al., "Dropout Reduces Underfitting" (arXiv 2303.01500).

# Top-1 accuracy on ImageNet-1K in percent, by cutoff epoch, as the paper reports it.
# `reference` is the schedule that it measures these against.
cutoffs:
  early:
    label: ViT-T on ImageNet, early dropout
    epochs: 600
    reference: none
    reference_accuracy: 76.29
    accuracy: {2: 76.22, 5: 76.47, 20: 76.56, 50: 76.70, 100: 76.64, 150: 76.55, 300: 76.62, 450: 76.28}
  late:
    label: ViT-B on ImageNet, late stochastic depth
    epochs: 300
    reference: standard
    reference_accuracy: 81.6
    accuracy: {2: 81.44, 5: 81.80, 20: 82.15, 50: 82.28, 100: 81.94, 150: 81.64, 200: 81.09}

# Read from the paper's plot: ViT-T at steps 100, 200, ... 3,000 of 93,600, with rate 0 and 0.1.
gde:
  none: [
    0.3396, 0.2982, 0.2019, 0.1844, 0.1004, 0.1012, 0.0856, 0.1060, 0.0533, 0.0408,
    0.0821, 0.0522, 0.1229, 0.0522, 0.0850, 0.0850, 0.0575, 0.0641, 0.0472, 0.0943,
    0.0512, 0.0759, 0.0596, 0.0612, 0.0769, 0.0567, 0.0571, 0.0421, 0.0735, 0.0707]
  standard: [
    0.2644, 0.1698, 0.1525, 0.1151, 0.0483, 0.0513, 0.0292, 0.0438, 0.1522, 0.0299,
    0.1094, 0.0879, 0.1241, 0.1521, 0.0874, 0.0812, 0.0921, 0.1063, 0.0993, 0.1206,
    0.1629, 0.1926, 0.0860, 0.1363, 0.0963, 0.3123, 0.2272, 0.0874, 0.1654, 0.2364]
