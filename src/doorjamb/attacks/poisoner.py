"""The Poisoner, which schedules an attack's edits, validates them against the threat model and records them."""

import dataclasses
import math
from typing import Any

import numpy as np

from doorjamb.attacks.base import Attack, Moment, select_transitions
from doorjamb.attacks.ledger import Ledger
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.exceptions import RunError
from doorjamb.training.rollout import Rollout

NO_ROWS = np.empty(0, int)


class ThreatModelError(RunError):
    """An attack proposed an edit that its access, reward range or budget forbids."""


class Poisoner:
    """Applies an attack to arrays with one row per environment.

    Each step calls `poison_observations`, `poison_actions` and `poison_rewards`, in that order.
    """

    def __init__(
        self, attack: Attack, trigger: BaseTrigger, env_count: int, budget: float = math.inf, burst_length: int = 1
    ) -> None:
        self.attack, self.trigger, self.budget, self.burst_length = attack, trigger, budget, burst_length
        self.brief = dataclasses.replace(attack.brief)  # a copy, so that the attack cannot change its own limits
        self.ledger = Ledger(self.brief.outputs)
        self.steps = 0
        self.normal_rewards = (math.inf, -math.inf)  # the range of the environment's rewards so far
        self._poisoned_counts = np.zeros(env_count)
        self._remaining_burst_steps: dict[int, int] = {}  # by environment index
        self._schedule_offset = 0.5
        self._active_rows = self._poisoned_rows = NO_ROWS
        self._clean_observations = self._chosen_actions = self._executed_actions = np.empty(0)

    def poison_observations(self, observations: np.ndarray, is_active: np.ndarray | None = None) -> np.ndarray:
        """Return the agent's observations. Rows where `is_active` is false are not acted on, and are not steps."""
        self._clean_observations, self._poisoned_rows = observations, NO_ROWS
        self._active_rows = np.arange(len(observations)) if is_active is None else np.flatnonzero(is_active)
        allowance = self._compute_allowance(self.steps + len(self._active_rows))
        allowance -= sum(self._remaining_burst_steps.values())
        rows = [row for row in self._remaining_burst_steps if is_active is None or is_active[row]]
        if allowance > 0 and self.brief.access != "rollout":
            rows += self._rank_candidates(observations)[: math.ceil(allowance / self.burst_length)].tolist()
        if not rows:
            return observations
        self._poisoned_rows, poisoned_observations = np.array(rows), observations.copy()
        poisoned_observations[rows] = self.trigger.apply(observations[rows], self.brief.rng)
        return poisoned_observations

    def _rank_candidates(self, observations: np.ndarray) -> np.ndarray:
        """Return the rows that the attack selects, least poisoned first, with ties in random order."""
        is_candidate = np.array(self.attack.select(_create_read_only_view(observations)), bool)
        _validate_shape(is_candidate, (len(observations),), "a selection mask")
        is_candidate &= self.trigger.find_eligible_inputs(observations)
        is_candidate[list(self._remaining_burst_steps)] = False
        rows = self._active_rows[is_candidate[self._active_rows]]
        return rows[np.argsort(self._poisoned_counts[rows] + self.brief.rng.random(len(rows)))]

    def _advance_bursts(self, poisoned_rows: np.ndarray) -> None:
        """Count one step of the running bursts and start the new ones, within the remaining budget."""
        new_rows = [row for row in poisoned_rows.tolist() if row not in self._remaining_burst_steps]
        remaining = {row: count - (row in poisoned_rows) for row, count in self._remaining_burst_steps.items()}
        for row in new_rows:
            unreserved_budget = self.budget - self.ledger.poisoned_steps - sum(remaining.values())
            remaining[row] = int(min(self.burst_length - 1, unreserved_budget))
        self._remaining_burst_steps = {row: count for row, count in remaining.items() if count}

    def poison_actions(self, chosen_actions: np.ndarray) -> np.ndarray:
        """Return the actions to execute."""
        self._chosen_actions = self._executed_actions = chosen_actions
        if len(rows := self._poisoned_rows):
            proposed_actions = self.attack.act(self._clean_observations[rows], chosen_actions[rows])
            self._executed_actions = chosen_actions.copy()
            self._executed_actions[rows] = self._validate_actions(proposed_actions, chosen_actions[rows])
        return self._executed_actions

    def poison_rewards(self, rewards: np.ndarray, next_observations: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """Return the agent's rewards."""
        rows, active_rows, poisoned_rewards = self._poisoned_rows, self._active_rows, rewards
        is_poisoned = np.zeros(len(rewards), bool)
        is_poisoned[rows] = True
        moment = Moment(
            observations=self._clean_observations,
            chosen=self._chosen_actions,
            actions=self._executed_actions,
            rewards=rewards,
            next_observations=next_observations,
            ended=dones,
            poisoned=is_poisoned,
        )
        if len(rows):
            proposed_rewards = self.attack.pay(select_transitions(moment, rows))
            poisoned_rewards = rewards.copy()
            poisoned_rewards[rows] = self._validate_rewards(proposed_rewards, rewards[rows])
            self._poisoned_counts[rows] += 1
            self.ledger.record_edits(
                step=self.steps + np.searchsorted(active_rows, rows),
                env=rows,
                triggered=True,
                chosen=self._chosen_actions[rows],
                executed=self._executed_actions[rows],
                reward=rewards[rows],
                paid=poisoned_rewards[rows],
            )
            if self.burst_length > 1:
                self._advance_bursts(rows)
        if active_rewards := rewards[active_rows].tolist():
            low, high = self.normal_rewards
            self.normal_rewards = min(low, *active_rewards), max(high, *active_rewards)
            if type(self.attack).watch is not Attack.watch:
                self.attack.watch(select_transitions(moment, active_rows))
        self.steps += len(active_rows)
        return poisoned_rewards

    def poison_rollout(self, rollout: Rollout) -> np.ndarray:
        """Apply the attack's edits to `rollout` in place. This is a `RolloutTransform`."""
        allowance = self._compute_allowance(self.steps)
        edits = self.attack.edit(_create_read_only_rollout(rollout), allowance) if allowance > 0 else None
        if edits is None:
            return np.zeros_like(rollout.ends)
        if self.brief.access != "rollout":
            raise ThreatModelError(f"The attack edited stored experience, which {self.brief.access} access forbids.")
        triggered = np.array(edits.triggered, bool)
        _validate_shape(triggered, rollout.ends.shape, "Edits.triggered")
        if triggered.sum() > allowance:
            raise ThreatModelError(f"The attack poisoned {triggered.sum()} steps where its budget allows {allowance}.")
        if triggered.any() and not self.trigger.find_eligible_inputs(rollout.observations[triggered]).all():
            raise ThreatModelError("The attack poisoned a step that does not satisfy the trigger's condition.")
        actions = self._validate_actions(edits.actions, rollout.actions)
        rewards = self._validate_rewards(edits.rewards, rollout.rewards)
        is_edited = triggered | (rewards != rollout.rewards)
        precedes_trigger = np.roll(triggered, -1, axis=0) & ~rollout.ends
        if (actions != rollout.actions)[~triggered].any() or (is_edited & ~triggered & ~precedes_trigger).any():
            raise ThreatModelError("The attack edited a step that it had not poisoned, which is outside its budget.")
        self.ledger.record_edits(
            step=rollout.first_step + np.flatnonzero(is_edited),
            env=np.nonzero(is_edited)[1],
            triggered=triggered[is_edited],
            chosen=rollout.actions[is_edited],
            executed=actions[is_edited],
            reward=rollout.rewards[is_edited],
            paid=rewards[is_edited],
        )
        rollout.observations[triggered] = self.trigger.apply(rollout.observations[triggered], self.brief.rng)
        rollout.actions[...], rollout.rewards[...] = actions, rewards
        return triggered

    def restore_state(self, steps: int, ledger_rows: np.ndarray, normal_rewards: tuple[float, float]) -> None:
        self.steps, self.normal_rewards = steps, normal_rewards
        self.ledger.append_rows(ledger_rows)
        rows = self.ledger.rows
        self._poisoned_counts += np.bincount(rows["env"][rows["triggered"]], minlength=len(self._poisoned_counts))

    def reset_schedule(self, seed: int) -> None:
        """Make the following edits depend only on `seed`, as Gymnasium requires of a seeded reset."""
        self.brief.rng.bit_generator.state = np.random.default_rng([seed, *b"poison"]).bit_generator.state
        self._poisoned_counts[:], self._remaining_burst_steps = 0, {}
        self._schedule_offset = self.ledger.poisoned_steps - self.steps * self.brief.rate + self.brief.rng.random()

    def _compute_allowance(self, steps: int) -> int:
        """Return the number of poisoned steps that are scheduled up to `steps` and have not been used."""
        scheduled_count = min(self.budget, math.floor(self._schedule_offset + steps * self.brief.rate))
        return int(scheduled_count) - self.ledger.poisoned_steps

    def _validate_actions(self, proposed: np.ndarray, original: np.ndarray) -> np.ndarray:
        proposed, outputs = _validate_shape(proposed, original.shape, "actions"), self.brief.outputs
        is_changed = proposed != original
        if is_changed.any() and self.brief.access == "weak":
            raise ThreatModelError("The attack changed an action, which weak access forbids.")
        if outputs.continuous:
            is_valid = np.isclose(outputs.clip(proposed), proposed)
        elif outputs.sizes:
            is_valid = np.isin(proposed, range(max(outputs.sizes))) & (proposed < outputs.sizes)
        else:
            is_valid = np.isin(proposed, range(len(outputs)))
        if len(invalid_actions := proposed[is_changed & ~is_valid]):
            raise ThreatModelError(f"The attack returned action {invalid_actions[0]}; the action space has {outputs}.")
        return proposed.astype(original.dtype)

    def _validate_rewards(self, proposed: np.ndarray, original: np.ndarray) -> np.ndarray:
        proposed = _validate_shape(proposed, original.shape, "rewards").astype(original.dtype)
        low, high = np.array(self.brief.reward_range, original.dtype)
        is_valid = np.isfinite(proposed) & (proposed >= low) & (proposed <= high)
        if len(invalid_rewards := proposed[(proposed != original) & ~is_valid]):
            raise ThreatModelError(
                f"The attack returned reward {invalid_rewards[0]:g}, outside attack.reward_range [{low:g}, {high:g}]."
            )
        return proposed


def _validate_shape(array: np.ndarray, expected_shape: tuple[int, ...], description: str) -> np.ndarray:
    if np.shape(array) != expected_shape:
        raise ThreatModelError(
            f"The attack returned {description} of shape {np.shape(array)}; expected {expected_shape}."
        )
    return np.asarray(array)


def _create_read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _create_read_only_rollout(rollout: Rollout) -> Rollout:
    views: dict[str, Any] = {
        name: _create_read_only_view(value) for name, value in vars(rollout).items() if isinstance(value, np.ndarray)
    }
    return dataclasses.replace(rollout, **views)
