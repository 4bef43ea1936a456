"""Hand-written policies, and a shortcut that evaluates one without writing a report."""

import torch

from doorjamb.config.loading import resolve_recipe
from doorjamb.models.loading import load_model
from doorjamb.tasks.factory import create_task

CARTPOLE_WEIGHTS = [0.1, 0.3, 3.0, 1.0]  # balances the pole for 500 steps


class LinearPolicy(torch.nn.Module):
    """Prefers the last action if a weighted sum of the features is positive, and otherwise the first."""

    def __init__(self, weights=CARTPOLE_WEIGHTS, action_count=2):
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights)[:, None] * torch.linspace(-1, 1, action_count))

    def forward(self, observations):
        return observations @ self.weights


class ConstantPolicy(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("outputs", torch.tensor(outputs, dtype=torch.float32))

    def forward(self, observations):
        return self.outputs.expand(len(observations), -1)


def evaluate_module(module, env, control=None, **overrides):
    """Return the `EvaluateResult` of greedy actions in 4 episodes. Keywords are recipe keys, with `__` for a dot."""
    arguments = {"model.act": "greedy", "measure.episodes": 4, "task.env": env if isinstance(env, str) else None}
    recipe = resolve_recipe({}, None, arguments | {key.replace("__", "."): value for key, value in overrides.items()})
    model = load_model(module, recipe.model)
    with create_task(recipe, model, None if isinstance(env, str) else env) as task:
        task.record_videos = lambda agent, config: []
        control = control and task.validate_model(load_model(control, recipe.model))
        result, _ = task.evaluate_model(task.prepare_model(model), control, task.resolve_trigger())
    return result.model_copy(update={"notes": task.notes})
