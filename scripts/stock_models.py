"""Models of stock layers and a Dataset, as a user would write them, for the benchmark."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def dataset() -> TensorDataset:
    x = torch.randn(20_000, 30)
    return TensorDataset(x, (x[:, 0] * x[:, 1] + x[:, 2] > 0).long())


def mlp(in_features: int, num_classes: int) -> nn.Module:
    """The default model as a user's own, which takes the plain step."""
    layers: list[nn.Module] = [nn.Flatten()]
    for size in (in_features, 32, 32, 32, 32, 32):
        layers += [nn.Linear(size, 32), nn.ReLU(inplace=True), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(32, num_classes))


def convnet(in_channels: int, num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((in_channels, 16, 1), (16, 32, 2), (32, 32, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(inplace=True), nn.Dropout()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)]
    return nn.Sequential(*layers, *head)


class Encoder(nn.Module):
    """Reads an image row by row."""

    def __init__(self, image_size: int, num_classes: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(image_size, 48), nn.Linear(48, num_classes)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(image_size, 48))
        layer = nn.TransformerEncoderLayer(48, 3, 128, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(images[:, 0]) + self.pos_embed).mean(1))
