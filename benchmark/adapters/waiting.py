"""Agents that wait for their next decision."""

from typing import Any


def skip_waits(envs: Any) -> None:
    """A listener for a run's "envs" event."""
