"""Networks of your own. A recipe names one as `learner.net = "own_network.py:build_classifier"`."""

import math

from torch import nn


def build_classifier(inputs, outputs):
    """Map RGB images with values from 0 to 1 to one logit for each class."""
    return nn.Sequential(
        nn.Conv2d(inputs.shape[0], 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, len(outputs)),
    )


def build_policy(inputs, outputs):
    """Map observations in the environment's units to logits, or to the means of a continuous action."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(inputs.shape), 128), nn.Tanh(), nn.Linear(128, len(outputs)))
