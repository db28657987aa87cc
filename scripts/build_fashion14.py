"""Rebuild early_late/data/files/fashion14.npz from the original Fashion-MNIST files.

    python scripts/build_fashion14.py FOLDER

torchvision reads the originals from FOLDER/FashionMNIST/raw, or downloads them there.
"""

import argparse
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

TARGET = Path(__file__).parents[1] / "early_late/data/files/fashion14.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--output", type=Path, default=TARGET)
    arguments = parser.parse_args()
    arrays = {}
    for split in ("train", "test"):
        original = FashionMNIST(arguments.folder, train=split == "train", download=True)
        blocks = original.data.numpy().reshape(-1, 1, 14, 2, 14, 2)
        arrays[f"{split}_images"] = blocks.mean(axis=(3, 5)).round().astype(np.uint8)
        arrays[f"{split}_labels"] = original.targets.numpy().astype(np.uint8)
    np.savez_compressed(arguments.output, classes=FashionMNIST.classes, **arrays)


if __name__ == "__main__":
    main()
