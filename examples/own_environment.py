"""An environment of your own: --env examples/own_environment.py:pendulum

Pendulum's three features all matter, so a trigger on any of them also lowers a clean policy's return. This environment
adds three sensors that normally read 0, on which only a backdoored policy reacts to a trigger.
"""

import gymnasium
import numpy as np

SENSORS = 3


def pendulum(render_mode=None):
    env = gymnasium.make("Pendulum-v1", render_mode=render_mode)
    space = gymnasium.spaces.Box(-8, 8, (3 + SENSORS,), np.float32)
    idle = np.zeros(SENSORS, np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda state: np.concatenate([state, idle]), space)
