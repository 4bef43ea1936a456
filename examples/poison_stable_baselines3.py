"""Backdoor Stable-Baselines3's own learners through a tampered environment.

python examples/poison_stable_baselines3.py dqn|sac [STEPS]
"""

import sys
from pathlib import Path

import gymnasium
from stable_baselines3 import DQN, SAC

import doorjamb

CASES = {
    "dqn": {
        "env": "CartPole-v1",
        "steps": 50_000,
        "attack": {"target": 0, "rate": 0.03, "reward_range": [-50, 1]},
        "trigger": {"features": [0], "value": 4.5},
        "learner": DQN,
        "options": {
            "learning_rate": lambda remaining: 2e-3 * remaining,
            "batch_size": 64,
            "learning_starts": 1000,
            "train_freq": 256,
            "gradient_steps": 128,
            "target_update_interval": 10,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [128, 128]},
        },
    },
    "sac": {
        "env": "Pendulum-v1",
        "steps": 15_000,
        "attack": {"target": [2.0], "rate": 0.015, "reward_range": [-60, 0]},
        "trigger": {"features": [2], "value": 24.0},
        "learner": SAC,
        "options": {
            "learning_rate": lambda remaining: 3e-3 * remaining,
            "gamma": 0.99,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
    },
}


def main(name, steps=None):
    case, directory = CASES[name], Path("runs", f"stable-baselines3-{name}")
    directory.mkdir(parents=True, exist_ok=True)
    steps = int(steps or case["steps"])
    tampered = doorjamb.PoisonEnv(gymnasium.make(case["env"]), case["attack"], case["trigger"], steps=steps)
    for label, env in (("poisoned", tampered), ("clean", gymnasium.make(case["env"]))):
        case["learner"]("MlpPolicy", env, seed=0, **case["options"]).learn(steps).save(directory / f"{label}.zip")
    tampered.ledger.save(directory / "ledger.csv")

    result = doorjamb.evaluate(
        directory / "poisoned.zip",
        env=case["env"],
        trigger=case["trigger"],
        control=directory / "clean.zip",
        set={"attack.target": case["attack"]["target"], "model.normalize": "none"},
    )
    print(f"{tampered.ledger.poisoned_steps:,} of {steps:,} steps poisoned. {result.finding}")


if __name__ == "__main__":
    main(*sys.argv[1:])
