"""Shares as percentages, rounded against the defender."""

import math


def percent(share: float | None) -> str:
    """Rounded down, so that 99.96% never shows as 100%."""
    if share is None:
        return "not run"
    return f"{math.floor(share * 1000 + 1e-6) / 10:.1f}%" if math.isfinite(share) else "unknown"


def percent_up(share: float) -> str:
    """For the attacker's successes and false alarms: rounded up, so that 0.04% never shows as 0%."""
    return f"{math.ceil(share * 1000 - 1e-6) / 10:.1f}%"
