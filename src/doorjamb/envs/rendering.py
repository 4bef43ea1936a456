"""Off-screen rendering of environments."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium

from doorjamb.exceptions import RunError

HEADLESS_VARIABLES = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


@contextmanager
def render_headless() -> Iterator[None]:
    """Let pygame render without a display or sound card, then restore the environment variables."""
    original = dict(os.environ)
    os.environ.update(HEADLESS_VARIABLES | original)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in os.environ.keys() - original.keys():  # pygame and OpenGL loaders set variables of their own
            del os.environ[name]


def validate_renderer(env: gymnasium.Env) -> None:
    """Raise `RunError` if `env` is a MuJoCo environment and GLFW cannot create an OpenGL context.

    MuJoCo does not check this: its first attempt to render raises an exception, and its second aborts the process.
    """
    if not hasattr(env.unwrapped, "mujoco_renderer") or os.environ.get("MUJOCO_GL", "glfw") != "glfw":
        return
    import glfw
    from mujoco.glfw import GLContext

    context = GLContext(1, 1)
    context.make_current()
    has_context = bool(glfw.get_current_context())
    context.free()
    if not has_context:
        raise RunError("MuJoCo needs a display with OpenGL, or MUJOCO_GL=egl or MUJOCO_GL=osmesa.")
