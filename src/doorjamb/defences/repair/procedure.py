"""Running a repair method together with its self-check."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from doorjamb.core.results.repair import PlantedBackdoorResult
from doorjamb.defences.base import Suspect
from doorjamb.defences.repair.rebuild import TARGET_RELATIVE_RETURN
from doorjamb.defences.repair.return_monitor import MonitoredSuspect, ReturnMonitor
from doorjamb.defences.repair.self_check import SelfCheck
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.formatting import format_number
from doorjamb.utils.progress import track_progress

logger = logging.getLogger(__name__)

type BoundRepairer = Callable[[Suspect], nn.Module]


class RepairOutcome(NamedTuple):
    module: nn.Module
    planted_backdoors: list[PlantedBackdoorResult]


class RepairProcedure:
    """All runs of `method` start from the same random state, so they differ only by the model that they repair."""

    def __init__(self, method: BoundRepairer, suspect: Suspect, monitor: ReturnMonitor | None, seed: int) -> None:
        self._method, self._suspect, self._monitor, self._seed = method, suspect, monitor, seed
        self._rng_state = suspect.rng.bit_generator.state

    def repair_without_check(self) -> RepairOutcome:
        return RepairOutcome(self._run_method(self._suspect), [])

    def repair_with_check(self, *, discards_weights: bool) -> RepairOutcome:
        """Repair the suspect, and a copy of it with planted backdoors.

        If the method `discards_weights` and the copy acts as the suspect does, the repair of the copy serves as both.
        A model in which a planted backdoor survives is never returned.
        """
        suspect = self._suspect
        if not suspect.is_differentiable or not any(each.is_floating_point() for each in suspect.module.parameters()):
            return self.repair_without_check()
        # Any other method runs first, so that its result does not depend on the self-check.
        repaired = None if discards_weights else self._run_method(suspect)
        logger.info("Planting backdoors in a copy of the model, for the self-check.")
        check = SelfCheck(suspect)
        if discards_weights and self._is_valid_teacher(check):
            repaired_copy = self._run_method(check.backdoored)
            if not _has_survivor(results := check.evaluate_repair(repaired_copy)):
                return RepairOutcome(repaired_copy, results)
            repaired = self._run_method(suspect)
            return RepairOutcome(repaired, check.evaluate_repair(repaired_copy, repaired))
        repaired = self._run_method(suspect) if repaired is None else repaired
        repaired_copy = self._run_method(check.backdoored, is_check=True) if check.has_effective_backdoor else repaired
        results = check.evaluate_repair(repaired_copy, repaired)
        if discards_weights and _has_survivor(results):  # the check trains for less time, so it needs its own control
            results = check.evaluate_repair(repaired_copy, repaired, self._run_method(suspect, is_check=True))
        return RepairOutcome(repaired, results)

    def _is_valid_teacher(self, check: SelfCheck) -> bool:
        if not (self._monitor and check.has_effective_backdoor and check.has_same_clean_outputs()):
            return False
        return self._monitor.compare_returns(check.backdoored.module).relative_mean >= TARGET_RELATIVE_RETURN

    def _run_method(self, suspect: Suspect, *, is_check: bool = False) -> nn.Module:
        """Run the method on a copy of the module, with a progress bar that shows the last measured return."""
        if monitor := None if is_check else self._monitor:
            monitor.latest = None
        suspect.rng.bit_generator.state = self._rng_state
        fields = {field.name: getattr(suspect, field.name) for field in dataclasses.fields(Suspect)}
        with track_progress("Checking" if is_check else "Repairing", 100) as report, use_torch_seed(self._seed):
            fields["module"] = copy.deepcopy(suspect.module)
            fields["report"] = lambda fraction: report(min(99, int(100 * fraction)), _describe_return(monitor))
            return self._method(MonitoredSuspect(**fields, monitor=monitor)).to(suspect.device).eval()


def _has_survivor(results: list[PlantedBackdoorResult]) -> bool:
    return any(result.status == "survived" for result in results)


def _describe_return(monitor: ReturnMonitor | None) -> str:
    if not (monitor and (latest := monitor.latest)):
        return ""
    return f"return {format_number(latest.repaired.mean())} (original {format_number(latest.original.mean())})"
