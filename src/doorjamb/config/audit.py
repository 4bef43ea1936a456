"""The `[audit]` table."""

from typing import Annotated, Any

from pydantic import Field

from doorjamb.config.types import PositiveInt, SettingsModel

DEFAULT_FALSE_ALARM_RATE = 0.02


class AuditSettings(SettingsModel):
    method: str | None = None
    """`auto` (the default), `neural-cleanse`, `spectral`, `clustering`, or `file.py:function`."""
    options: dict[str, Any] = {}
    """The method's own parameters."""
    false_alarm_rate: Annotated[float, Field(ge=0.001, le=0.5)] = DEFAULT_FALSE_ALARM_RATE
    """`auto`: the probability of flagging a clean model that resembles those it was calibrated on."""
    samples: str | None = None
    """A run directory with training samples, for `spectral` and `clustering`. Within `run`, its own."""
    episodes: Annotated[PositiveInt, Field(ge=4, le=256)] | None = None
    """Episodes for each metric of the audit: by default 6 for Atari, else 12."""
    cap: PositiveInt = 750
    """Steps after which the audit truncates an episode."""
