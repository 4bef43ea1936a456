"""An in-distribution trigger: a condition that the environment's own states satisfy."""

from typing import Any

import numpy as np
from pydantic import ValidationError

from doorjamb.config.attack import Region
from doorjamb.core.trigger import is_in_region
from doorjamb.core.trigger_kinds.base import KindContext, TriggerKind
from doorjamb.core.trigger_kinds.function import CheckedFunction
from doorjamb.exceptions import InputError


class Condition(TriggerKind):
    """Modifies no observation. A step is triggered if `trigger.function(observations, **options)` is true for it.

    Without a function, `options` are the keys of a `Region`.
    """

    requires_single_entry = False
    is_condition = True

    def __init__(self, context: KindContext, /, **options: Any) -> None:
        super().__init__(context)
        self._test = CheckedFunction(context, options) if context.settings.function else _parse_region(options)

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return batch

    def find_eligible_inputs(self, batch: np.ndarray) -> np.ndarray:
        if isinstance(self._test, Region):
            return is_in_region(self._test, batch, self.context.inputs, "trigger.options")
        return self._test.validate_array(self._test(batch), (len(batch),), bool)

    def describe(self) -> str:
        if not isinstance(test := self._test, Region):
            return f"the states that satisfy {test.name}"
        quantity = "the mean pixel value" + (f" of box {list(test.box)}" if test.box else "")
        quantity = quantity if test.feature is None else f"feature {test.feature}"
        limits = [f"{name} {value:g}" for name in ("above", "below") if (value := getattr(test, name)) is not None]
        return f"the states with {quantity} {' and '.join(limits)}"


def _parse_region(options: dict[str, Any]) -> Region:
    try:
        return Region.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{'.'.join(['trigger.options', *map(str, problem['loc'][:1])])}: "
            f"{problem['msg'].removeprefix('Value error, ')}. A condition requires trigger.function, or a region "
            "such as {feature = 0, above = 0.5}."
        ) from None
