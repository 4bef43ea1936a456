"""Creation of a recipe's task, and the result fields that identify it."""

from collections.abc import Callable
from typing import Any

from doorjamb.config.recipe import Recipe
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.model import Model
from doorjamb.tasks.base import Task
from doorjamb.tasks.classifier import ClassifierTask
from doorjamb.tasks.policy import PolicyTask


def create_task(
    recipe: Recipe,
    model: Model | None,
    env: InMemoryEnv | None = None,
    attack: Callable[..., Any] | None = None,
    training: bool = False,
) -> Task:
    """`model` determines a classifier's input size and classes, or the wrappers of a policy's environment."""
    if recipe.task.data:
        return ClassifierTask(recipe, model, training, attack)
    if recipe.task.env or env is not None:
        wrappers = model.spec.wrappers if model else None
        return PolicyTask(recipe, env, attack, wrappers.wrap_env if wrappers else None)
    hint = f" The model was trained on {model.spec.env}." if model and model.spec.env else ""
    raise InputError(f"task.env: give an environment (--env) or a directory of images (--data, task.data).{hint}")


def collect_evaluation_fields(
    result: EvaluateResult, task: Task, model: Model, trigger: BaseTrigger | None
) -> dict[str, Any]:
    """Return the fields of `result` together with those that identify the model, the settings and the trigger."""
    return dict(result) | collect_identity_fields(task, model) | collect_trigger_fields(task, trigger)


def collect_trigger_fields(task: Task, trigger: BaseTrigger | None) -> dict[str, Any]:
    return {"trigger": trigger and trigger.describe(), "target": task.target.name if trigger and task.target else None}


def collect_identity_fields(task: Task, model: Model) -> dict[str, Any]:
    """Return the fields by which every result identifies its model and settings."""
    settings = task.recipe.model_dump(mode="json", exclude_none=True, exclude={"perturb"})
    if model.spec.kind == "policy":
        settings["model"]["act"] = model.spec.act
    else:
        settings["model"] |= {"size": list(task.inputs.shape[1:]), "classes": list(task.outputs.names)}
    notes = list(dict.fromkeys([*model.notes, *task.notes]))
    return {"settings": settings, "model_sha256": model.sha256, "notes": notes}
