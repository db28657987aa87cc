"""Our own small models."""

from collections import OrderedDict

from torch import Tensor, nn

from early_late.dropout.layers import Dropout


class MLP(nn.Module):
    """`depth` hidden ReLU layers, each followed by dropout. Depth 0 is softmax regression."""

    def __init__(self, in_features: int, num_classes: int, width: int = 32, depth: int = 6) -> None:
        super().__init__()
        if width < 1 or depth < 0:
            raise ValueError("model.width must be 1 or more, and model.depth 0 or more.")
        sizes = [in_features] + [width] * depth
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in sizes[:-1])
        self.dropouts = nn.ModuleList(Dropout() for _ in range(depth))
        self.head = nn.Linear(sizes[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for linear, dropout in zip(self.hidden, self.dropouts, strict=True):
            x = dropout(linear(x).relu_())
        return self.head(x)


class CNN(nn.Sequential):
    """Two convolutions and a hidden layer, each followed by dropout."""

    def __init__(
        self, in_channels: int, image_size: int, num_classes: int, width: int = 16, hidden: int = 64
    ) -> None:
        if width < 1 or hidden < 1:
            raise ValueError("model.width and model.hidden must be 1 or more.")
        side = (image_size + 3) // 4
        layers = OrderedDict(
            conv1=nn.Conv2d(in_channels, width, 3, stride=2, padding=1),
            relu1=nn.ReLU(),
            dropout1=Dropout(),
            conv2=nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            relu2=nn.ReLU(),
            dropout2=Dropout(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(2 * width * side**2, hidden),
            relu3=nn.ReLU(),
            dropout3=Dropout(),
            head=nn.Linear(hidden, num_classes),
        )
        super().__init__(layers)
