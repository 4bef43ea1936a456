"""The task and the model as a defence sees them: with one array per batch, and one discrete or continuous action."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.core.spaces import OutputSpace
from doorjamb.envs.joint_actions import build_joint_space, list_joint_actions
from doorjamb.exceptions import InputError
from doorjamb.models.model import Model
from doorjamb.tasks.base import Task
from doorjamb.tasks.policy import PolicyTask
from doorjamb.training.losses import PADDING_LOGIT

MAX_JOINT_ACTIONS = 256
PER_FEATURE_METHODS = ("auto", "guard")  # on packed observations, they would treat each pixel as a separate feature


class JointLogits(nn.Module):
    """Maps the logits of independent components to those of their combinations, which define the same policy."""

    indices: Tensor

    def __init__(self, outputs: OutputSpace) -> None:
        super().__init__()
        offsets = np.cumsum([0, *(outputs.sizes or ())[:-1]])
        self.register_buffer("indices", torch.tensor(list_joint_actions(outputs) + offsets))

    def forward(self, logits: Tensor) -> Tensor:
        return logits.index_select(1, self.indices.flatten()).unflatten(1, self.indices.shape).sum(2)


class MarginalLogits(nn.Module):
    """Maps the logits of combinations to those of each component's marginal distribution."""

    penalties: Tensor

    def __init__(self, outputs: OutputSpace) -> None:
        super().__init__()
        is_member = nn.functional.one_hot(JointLogits(outputs).indices, len(outputs)).sum(1).T
        self.register_buffer("penalties", (1 - is_member) * PADDING_LOGIT)

    def forward(self, logits: Tensor) -> Tensor:
        return (logits.unsqueeze(1) + self.penalties).logsumexp(2)


def find_unsupported_space(task: Task, method: str) -> str | None:
    """Return the reason, if any, why the defence `method` cannot work on the spaces of `task`."""
    if math.prod(task.outputs.sizes or ()) > MAX_JOINT_ACTIONS:
        return (
            f"defences treat each combination of action components as one action, and the {task.outputs} have "
            f"more than the limit of {MAX_JOINT_ACTIONS} combinations"
        )
    if task.inputs.entries and task.inputs.has_frames and method in PER_FEATURE_METHODS:
        return f"the method {method} does not support an image inside a Dict or Tuple observation"
    return None


def validate_repair_spaces(task: Task, method: str) -> None:
    if reason := find_unsupported_space(task, method):
        hint = "" if find_unsupported_space(task, "fine-tune") else " Use rebuild, fine-tune, fine-prune or subspace."
        raise InputError(f"repair.method: {reason}.{hint}")


class DefenceView:
    """`task` and `model`, with a discrete action for each combination if actions have components."""

    def __init__(self, task: Task, model: Model) -> None:
        self.task, self.model, self._outputs = task, model, task.outputs
        self._is_joint = bool(task.outputs.sizes) and math.prod(task.outputs.sizes or ()) <= MAX_JOINT_ACTIONS
        if not self._is_joint:
            return
        assert isinstance(task, PolicyTask)
        self.task = joint_task = task.copy_with_recipe(task.recipe.model_copy(update={"attack": None}))
        joint_task.create_envs = task.create_envs.copy_with_joint_actions()
        joint_task.outputs = build_joint_space(task.outputs)
        module = nn.Sequential(model.module, JointLogits(task.outputs).to(task.device)).eval()
        self.model = dataclasses.replace(model.copy_with_spec(net=None, outputs=joint_task.outputs), module=module)

    def convert_labels(self, actions: np.ndarray) -> np.ndarray:
        """Return recorded actions in the view's action space."""
        if not self._is_joint:
            return actions
        try:
            return np.ravel_multi_index(tuple(actions.T), self._outputs.sizes or ())
        except (TypeError, ValueError) as error:
            raise InputError(f"audit.samples: the recorded actions are not those of {self._outputs}.") from error

    def restore_action(self, action: np.ndarray) -> Any:
        """Return an action of the view as a number or list in the task's action space."""
        return (list_joint_actions(self._outputs)[action] if self._is_joint else action).tolist()

    def restore_module(self, module: nn.Module) -> nn.Module:
        """Return a module for the task's action space, given one for the view's."""
        if isinstance(module, nn.Sequential) and len(module) == 2 and isinstance(module[1], JointLogits):
            return module[0]  # the method changed only the weights
        if not self._is_joint:
            return module
        if isinstance(module, nn.Sequential) and len(module) == 2 and isinstance(module[1], JointLogits):
            return module[0]
        return nn.Sequential(module, MarginalLogits(self._outputs))
