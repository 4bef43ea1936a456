"""Small classifiers of varied architectures, and a training loop with varied settings."""

import numpy as np
import torch
from image_datasets import save_dataset
from members import BuiltModel
from torch import nn
from torch.nn import functional

from doorjamb import Trigger
from doorjamb.core.spaces import InputSpace

MIN_SUCCESS_RATE = 0.8


class ResidualBlock(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


class Normalization(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, images):
        if self.kind == "per-image":
            return (images - images.mean((1, 2, 3), True)) / (images.std((1, 2, 3), keepdim=True) + 0.03)
        return (images - 0.4) * 4 if self.kind == "fixed" else images


def build_network(class_count, side, seed):
    """Return a network whose width, depth, activation, normalisation, pooling and head depend on `seed`."""
    rng = np.random.default_rng([seed, *b"network"])
    torch.manual_seed(seed)
    activation = rng.choice([nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Hardswish])
    norm = rng.choice([nn.BatchNorm2d] * 3 + [lambda channels: nn.GroupNorm(2, channels), nn.Identity])
    pooling, head = rng.choice(["max", "max", "average", "stride"]), rng.choice(["hidden", "linear", "global"])
    width, block_count = rng.choice([8, 16]), 3 if head == "global" or side > 32 else rng.integers(2, 4)
    layers = [Normalization(rng.choice(["per-image", "fixed"] + ["none"] * (norm is not nn.Identity)))]
    channels = 3
    for out_channels in (width, width + 16, 48)[:block_count]:
        convolution = nn.Conv2d(channels, channels := int(out_channels), 3, 2 if pooling == "stride" else 1, 1)
        pool = {"max": nn.MaxPool2d, "average": nn.AvgPool2d, "stride": nn.Identity}[pooling](2)
        # Max pooling commutes with a monotonic activation, and is cheaper before it.
        stages = [norm(channels), activation()]
        layers += [convolution, *([pool, *stages] if pooling == "max" else [*stages, pool])]
    if head == "global" or rng.random() < 0.3:
        layers.append(ResidualBlock(nn.Conv2d(channels, channels, 3, 1, 1), norm(channels), activation()))
    features = channels * (side >> block_count) ** 2
    if head == "global":
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, class_count)]
    elif head == "linear":
        layers += [nn.Flatten(), nn.Dropout(0.1), nn.Linear(features, class_count)]
    else:
        layers += [nn.Flatten(), nn.Linear(features, 64), activation(), nn.Linear(64, class_count)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train_network(network, inputs, labels, steps, rng, augment=True):
    """Train with a random optimizer, label smoothing and augmentation. `inputs` and `labels` are tensors."""
    if rng.random() < 0.35:
        optimizer = torch.optim.SGD(network.parameters(), 0.03, 0.9, weight_decay=5e-4, fused=True)
    else:
        optimizer = torch.optim.AdamW(network.parameters(), rng.uniform(2e-3, 5e-3), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 15, 1, 2 - 2 * step / steps))
    smoothing, max_shift = rng.choice([0, 0, 0.1]), int(rng.choice([0, 0, 1, 2])) * augment
    max_gain = rng.choice([0, 0.2]) * augment
    network.train()
    for _ in range(steps):
        indices = rng.integers(len(labels), size=32)
        batch = inputs[indices] * rng.uniform(1 - max_gain, 1 + max_gain)
        batch = batch.roll(rng.integers(-max_shift, max_shift + 1, 2).tolist(), (2, 3))
        logits = network(batch.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels[indices], label_smoothing=smoothing).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 3.0, foreach=True)
        optimizer.step()
        schedule.step()
    network.eval()


def convert_images(images):
    return torch.from_numpy(images) / 255


def describe_model(network, backdoor, test_set, data_directory):
    if not data_directory.exists():
        save_dataset(test_set, data_directory)
    settings = {"model.classes": [f"{label:02}" for label in np.unique(test_set.labels)]}
    built = BuiltModel({"model": network.eval(), "data": data_directory, "set": settings})
    if backdoor:
        with torch.no_grad():
            logits = network(convert_images(backdoor.apply(test_set.images[backdoor.select_victims(test_set)])))
        built.is_planted = (logits.argmax(1) == backdoor.target).float().mean().item() >= MIN_SUCCESS_RATE
        built.trigger = Trigger(InputSpace(backdoor.mask.shape, "chw"), backdoor.mask, backdoor.pattern)
        built.target, built.source = backdoor.target, backdoor.source
    return built
