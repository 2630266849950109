"""ResNet-18 and ResNet-50 (He and others, 2015), with the stride on the 3×3 convolution, from PyTorch's layers."""

from torch import Tensor, nn


def normed_conv(channels: int, filters: int, size: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(filters)]


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, *, is_bottleneck: bool) -> None:
        super().__init__()
        self.filters = 4 * width if is_bottleneck else width
        if is_bottleneck:
            convs = [(channels, width, 1), (width, width, 3, stride), (width, self.filters, 1)]
        else:
            convs = [(channels, width, 3, stride), (width, width, 3)]
        self.branch = nn.Sequential(*[x for conv in convs for x in (*normed_conv(*conv), nn.ReLU(inplace=True))][:-1])
        is_same = (channels, stride) == (self.filters, 1)
        self.shortcut = nn.Sequential(*[] if is_same else normed_conv(channels, self.filters, 1, stride))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.branch(x).add_(self.shortcut(x)))


def resnet(depths: tuple[int, ...], *, is_bottleneck: bool) -> nn.Module:
    layers, channels = [*normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            block = Block(channels, 64 << stage, 2 if stage and not number else 1, is_bottleneck=is_bottleneck)
            layers, channels = [*layers, block], block.filters
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def resnet18() -> nn.Module:
    return resnet((2, 2, 2, 2), is_bottleneck=False)


def resnet50() -> nn.Module:
    return resnet((3, 4, 6, 3), is_bottleneck=True)
