"""Drives the real leader and node rules with a fake clock, network, stores and workers, from a seed.

Run `make simulate SEED=N` to replay one schedule, with all that happens in it.
"""

from .schedule import simulate

__all__ = ["simulate"]
