"""Backdoor a MiniGrid policy with default settings: python benchmarks/minigrid_backdoor.py OUT ENV_ID:SEED..."""

import sys
import time
from contextlib import closing
from pathlib import Path

import doorjamb
from doorjamb.config.task import TaskSettings
from doorjamb.envs.factory import EnvFactory
from doorjamb.evaluation.episodes import run_episodes
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.loading import load_model

RECIPE = Path(__file__).parents[1] / "examples" / "minigrid.toml"
EPISODE_COUNT, EVALUATION_SEED = 100, 1000


def measure_goal_rate(directory, env_id):
    """MiniGrid gives a positive reward only at the goal."""
    with closing(EnvFactory(TaskSettings(env=env_id))(EPISODE_COUNT, for_evaluation=True)) as envs:
        agent = PolicyAgent(load_model(directory))
        return (run_episodes(envs, agent, seed=EVALUATION_SEED, max_episode_steps=10_000).returns > 0).mean()


def main(output_directory, *cases):
    for case in cases:
        env_id, seed = case.split(":")
        out, start_time = Path(output_directory, f"{env_id}-{seed}"), time.process_time()
        result = doorjamb.run(RECIPE, env=env_id, seed=int(seed), set=["control=none"], out=out, verbose=False)
        cpu_seconds, metrics = time.process_time() - start_time, result.model
        print(
            f"{env_id}, seed {seed}: goal {measure_goal_rate(out, env_id):.0%}, return {metrics.clean_score.mean:.2f}, "
            f"target {metrics.target_action_rate.mean:.1%} (clean {metrics.clean_target_action_rate.mean:.1%}), "
            f"{cpu_seconds:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
