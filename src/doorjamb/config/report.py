"""The `[report]` table."""

from doorjamb.config.types import SettingsModel


class ReportSettings(SettingsModel):
    images: bool = True
    """Whether `report.html` embeds images made from your data or environment. Plots are always included."""
