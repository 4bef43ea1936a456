"""The training loop, with checkpoints from which a later call resumes."""

import logging
import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from doorjamb.exceptions import InputError, RunError, build_missing_extra_error
from doorjamb.models.formats.native import read_tensors, write_tensors
from doorjamb.storage.output_directory import SAMPLES_FILE
from doorjamb.tasks.base import TrainingSetup
from doorjamb.training.base import TrainingProgress
from doorjamb.utils.progress import track_progress

CHECKPOINT_INTERVAL_SECONDS = 15
CURVE_POINT_COUNT = 100

logger = logging.getLogger(__name__)


@dataclass
class TrainingHistory:
    seconds: float = 0.0
    curve: list[tuple[int, float]] = field(default_factory=list)


def run_training(setup: TrainingSetup, checkpoint: Path, title: str, tensorboard: bool = False) -> TrainingHistory:
    """Train to the last step and close `setup`. Samples and TensorBoard logs go to the checkpoint's directory."""
    learner = setup.learner
    history = _load_checkpoint(setup, checkpoint) if checkpoint.exists() else TrainingHistory()
    try:
        with (
            setup,
            track_progress(title, learner.total_steps, learner.steps) as report_progress,
            _open_curve_log(checkpoint if tensorboard else None, history) as log_point,
        ):
            learner.run_updates(_TrainingMonitor(setup, checkpoint, history, report_progress, log_point))
    except RunError as error:
        state = f"The last valid checkpoint is {checkpoint}." if checkpoint.exists() else "No update was made."
        raise RunError(f"{error} {state}") from error
    return history


@dataclass
class _TrainingMonitor:
    """The `ProgressCallback` that records the learning curve, shows the progress and writes the checkpoints."""

    setup: TrainingSetup
    checkpoint: Path
    history: TrainingHistory
    report_progress: Callable[[int, str], object]
    log_point: Callable[[int, float], object]

    def __post_init__(self) -> None:
        self._start_time: float | None = None
        self._last_save_time = -math.inf  # so that the first update is saved
        self._recent_scores: deque[float] = deque(maxlen=self.setup.learner.score_window)
        self._pending_scores: list[float] = []  # since the last point of the curve

    def __call__(self, progress: TrainingProgress) -> None:
        if self._start_time is None:  # the learner has finished its set-up
            self._start_time = time.perf_counter() - self.history.seconds
            return
        setup, steps, recent_scores = self.setup, progress.steps, self._recent_scores
        is_last_update = steps == setup.learner.total_steps
        self._extend_curve(progress, is_last_update)
        recent_scores += progress.scores
        status = f"score {sum(recent_scores) / len(recent_scores):.4g}" if recent_scores else "no score yet"
        if setup.poisoner:
            status += f"  poisoned {setup.poisoner.ledger.poisoned_steps:,}"
        self.report_progress(steps, status)
        if is_last_update and (samples := setup.get_samples()):
            samples.save(self.checkpoint.with_name(SAMPLES_FILE))
        is_due = time.perf_counter() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS
        if is_last_update or (is_due and steps <= setup.last_checkpoint_step):
            self.history.seconds = time.perf_counter() - self._start_time
            _save_checkpoint(setup, self.checkpoint, self.history)
            self._last_save_time = time.perf_counter()

    def _extend_curve(self, progress: TrainingProgress, is_last_update: bool) -> None:
        curve = self.history.curve
        self._pending_scores += progress.scores
        steps_since_point = progress.steps - (curve[-1][0] if curve else 0)
        is_due = is_last_update or steps_since_point >= self.setup.learner.total_steps / CURVE_POINT_COUNT
        if self._pending_scores and is_due:
            curve.append((progress.steps, float(np.mean(self._pending_scores))))
            self.log_point(*curve[-1])
            self._pending_scores = []


def import_summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise build_missing_extra_error("tensorboard", "tensorboard = true") from error
    return SummaryWriter


@contextmanager
def _open_curve_log(checkpoint: Path | None, history: TrainingHistory) -> Iterator[Callable[[int, float], object]]:
    """Rewrite the TensorBoard log from `history`, and yield a callback that appends a point."""
    if not checkpoint:
        yield lambda steps, score: None
        return
    stage_name = checkpoint.stem.removesuffix("checkpoint").strip("-") or "model"
    log_directory = checkpoint.with_name("tensorboard") / stage_name
    shutil.rmtree(log_directory, ignore_errors=True)
    with import_summary_writer()(str(log_directory), flush_secs=10) as writer:
        for steps, score in history.curve:
            writer.add_scalar("score", score, steps)
        yield lambda steps, score: writer.add_scalar("score", score, steps)


def _save_checkpoint(setup: TrainingSetup, checkpoint: Path, history: TrainingHistory) -> None:
    tensors = setup.learner.state_dict()
    metadata: dict[str, object] = {"seconds": history.seconds, "curve": history.curve}
    if poisoner := setup.poisoner:
        tensors["ledger"] = torch.from_numpy(poisoner.ledger.rows.view(np.uint8))
        metadata["normal_rewards"] = poisoner.normal_rewards
    write_tensors(checkpoint, tensors, metadata)


def _load_checkpoint(setup: TrainingSetup, checkpoint: Path) -> TrainingHistory:
    learner, (tensors, metadata) = setup.learner, read_tensors(checkpoint)
    try:
        assert metadata
        learner.load_state_dict(tensors)
        if setup.poisoner:
            setup.poisoner.restore_state(learner.steps, tensors["ledger"].numpy(), tuple(metadata["normal_rewards"]))
        history = TrainingHistory(metadata["seconds"], [tuple(point) for point in metadata["curve"]])
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise InputError(f"{checkpoint} is damaged ({error!r:.200}). Delete it to train from the start.") from error
    logger.info("%s", f"Resuming from step {learner.steps:,} of {learner.total_steps:,}.")
    return history
