"""Stable-Baselines3 zips and RL Zoo directories, read without running their pickles."""
