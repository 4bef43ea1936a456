"""The registry of attacks on policies, and construction of a Poisoner from the `[attack]` table."""

import math
from collections.abc import Callable

import numpy as np

from doorjamb.attacks.base import Attack, Brief
from doorjamb.attacks.poisoner import Poisoner
from doorjamb.attacks.unpacking import UnpackingAttack
from doorjamb.config.attack import AttackSettings
from doorjamb.core.spaces import OutputSpace, Target
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.exceptions import InputError
from doorjamb.utils.registry import Registry
from doorjamb.utils.user_code import get_callable_name, translate_user_errors, validate_options

AttackFactory = Callable[..., Attack]

ATTACKS: Registry[AttackFactory] = Registry(
    "attack.name",
    "doorjamb.attacks",
    {
        "trojdrl": "trojdrl:TrojDRL",
        "contrary": "contrary:Contrary",
        "unlikely": "unlikely:Unlikely",
        "sleepernets": "sleepernets:SleeperNets",
        "q-incept": "q_incept:QIncept",
        "badrl": "badrl:BadRL",
    },
)
DEFAULT_ATTACK, DEFAULT_COVER = "trojdrl", 0.5


def get_attack_name(settings: AttackSettings, factory: AttackFactory | None = None) -> str:
    """Return the name of the attack that `build_poisoner` builds, for results and messages."""
    return get_callable_name(factory) if factory else settings.name or DEFAULT_ATTACK


def build_poisoner(
    settings: AttackSettings,
    trigger: BaseTrigger,
    outputs: OutputSpace,
    *,
    envs: int,
    steps: int | None,
    seed: int,
    factory: AttackFactory | None = None,
) -> Poisoner:
    """Build the Poisoner for `envs` environments and `steps` steps, if known. `factory` overrides `settings.name`."""
    name = get_attack_name(settings, factory)
    is_bundled = factory is None and name in ATTACKS
    factory = factory or ATTACKS.resolve_name(name)
    rate, budget = _compute_rate_and_budget(settings, steps)
    if settings.source:
        raise InputError(
            "attack.source applies only to classifiers; for a partial Trojan in a policy use attack.where."
        )
    if not outputs.continuous and max(outputs.sizes or [len(outputs)]) < 2:
        raise InputError("task.env has only 1 action; an attack requires at least 2.")
    attack_class = factory if isinstance(factory, type) and issubclass(factory, Attack) else Attack
    brief = Brief(
        inputs=trigger.inputs,
        outputs=outputs,
        target=None if settings.target is None else Target.from_value(settings.target, outputs, settings.tolerance),
        access=settings.access or attack_class.access[0],
        reward_range=settings.reward_range or attack_class.reward_range,
        rate=rate,
        rng=np.random.default_rng([seed, *b"attack"]),
        trigger=trigger,
        total_steps=steps,
    )
    with translate_user_errors(f"attack.name {name}"):
        attack = factory(brief, **validate_options(factory, settings.options, "attack"))
    if not isinstance(attack, Attack):
        raise InputError(f"attack.name: {name} returned {type(attack).__name__}; expected a doorjamb.Attack.")
    # The defaults of an attack that a function returns are known only now.
    brief.access, brief.reward_range = settings.access or attack.access[0], settings.reward_range or attack.reward_range
    attack.brief = brief
    _validate_attack(attack, name, settings)
    if trigger.inputs.entries and not is_bundled:
        attack = UnpackingAttack(attack)
    if settings.where:
        from doorjamb.attacks.partial import PartialAttack  # imports PyTorch

        attack = PartialAttack(attack, settings.where, DEFAULT_COVER if settings.cover is None else settings.cover)
    return Poisoner(attack, trigger, envs, budget, settings.burst or 1)


def _validate_attack(attack: Attack, name: str, settings: AttackSettings) -> None:
    brief = attack.brief
    if brief.access not in attack.access:
        raise InputError(f"attack.access: {name} requires {' or '.join(attack.access)} access, not {brief.access}.")
    if type(attack).edit is not Attack.edit and "rollout" not in attack.access:
        raise InputError(f'attack.name: {name} overrides edit, so its class must set access = ("rollout",).')
    if attack.targeted not in (None, brief.target is not None):
        raise InputError(f"attack.target: {name} {'requires a' if attack.targeted else 'accepts no'} target.")
    if brief.outputs.action_shape and not attack.continuous:
        raise InputError(f"attack.name: {name} is defined for discrete actions only, in a Discrete space.")
    if (settings.burst or 1) > 1 and brief.trigger and brief.trigger.is_condition:
        raise InputError(
            "attack.burst cannot be combined with trigger.kind=condition, which may not hold in the next step."
        )
    for key in ("burst", "where"):
        if getattr(settings, key) and brief.access == "rollout":
            raise InputError(f"attack.{key} requires weak or strong access, but {name} uses rollout access.")


def _compute_rate_and_budget(settings: AttackSettings, steps: int | None) -> tuple[float, float]:
    """Return the fraction of steps to poison and their maximum number."""
    if steps is None:
        if settings.rate is None:
            raise InputError("attack.count requires the number of training steps; pass steps, or set attack.rate.")
        return settings.rate, math.inf
    if (budget := settings.compute_budget(steps)) > steps:
        raise InputError(f"attack.count: {budget:,} exceeds the {steps:,} training steps.")
    return budget / steps, budget
