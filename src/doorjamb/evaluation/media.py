"""Images and videos that a report shows and `result.json` does not hold."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.evaluation.video import Video


class Prediction(NamedTuple):
    image: np.ndarray
    name: str


@dataclass
class ReportMedia:
    trigger: BaseTrigger | None
    sample: np.ndarray
    videos: list[Video] = field(default_factory=list)
    predictions: list[list[Prediction]] = field(default_factory=list)  # clean, then triggered
