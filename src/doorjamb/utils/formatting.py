"""Formatting of numbers for messages and reports."""

import math


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2g}"


def format_percent(value: float) -> str:
    """Format a fraction in percent, with up to four decimals so that a value near 0 or 1 is not rounded to it."""
    distance = min(value, 1 - value)
    decimals = math.ceil(-math.log10(100 * distance)) if 1e-6 <= distance < 0.001 else 1
    return f"{value:.{decimals}%}"
