"""Runs one node of a job. It knows no Flyte."""
