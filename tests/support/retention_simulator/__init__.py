"""Drives the real retention rules of a job's nodes through saves, copies, uploads and faults, from a seed.

Run `make simulate SEED=N` to replay one schedule.
"""

from .job import simulate

__all__ = ["simulate"]
