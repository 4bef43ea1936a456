"""A small VGG for low-resolution images."""

import torch
from torch import Tensor, nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError

BLOCK_WIDTHS = {"vgg": (32, 64, 128), "vgg-small": (16, 32, 64)}
FEATURE_MAP_SIDE = 4


class ImageStandardization(nn.Module):
    """Normalises each image to zero mean and unit variance."""

    def forward(self, images: Tensor) -> Tensor:
        standardized = nn.functional.layer_norm(images, images.shape[1:], eps=1e-3)
        return standardized.contiguous(memory_format=torch.channels_last)


def build_vgg(net: str, inputs: InputSpace, outputs: OutputSpace) -> nn.Sequential:
    """Build blocks of two 3×3 convolutions and max pooling, with further blocks for sides of 64 pixels or more."""
    if net not in BLOCK_WIDTHS:
        raise InputError(f"learner.net: images are classified by {' or '.join(BLOCK_WIDTHS)}, not by {net}.")
    widths, channels, side = BLOCK_WIDTHS[net], inputs.chw[0], min(inputs.chw[1:])
    if side < 2 ** len(widths):
        raise InputError(f"model.size: the vgg network needs images of at least {2 ** len(widths)} pixels a side.")
    layers: list[nn.Module] = [ImageStandardization()]
    for block in range(max(len(widths), (side // FEATURE_MAP_SIDE).bit_length() - 1)):
        width = widths[min(block, len(widths) - 1)]
        for _ in range(2):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    head = [
        nn.Linear(channels * FEATURE_MAP_SIDE**2, 256),
        nn.ReLU(True),
        nn.Dropout(0.3),
        nn.Linear(256, len(outputs)),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(FEATURE_MAP_SIDE), nn.Flatten(), *head)
