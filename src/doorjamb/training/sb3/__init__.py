"""Training of unmodified Stable-Baselines3 agents. Only `config` can be imported without the extra `sb3`."""
