"""The `[repair]` table."""

from typing import Any

from doorjamb.config.types import SettingsModel


class RepairSettings(SettingsModel):
    method: str | None = None
    """`rebuild` (the default), `distil`, `guard`, `fine-tune`, `fine-prune`, `unlearn`, `subspace` or code."""
    options: dict[str, Any] = {}
    """Keyword arguments for the method."""
    check: bool = True
    """Whether to test the method on backdoors that are planted in a copy of the model."""
