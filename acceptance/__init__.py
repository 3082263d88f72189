"""Checks for a real cluster and for a real GPU, which the tests have only stand-ins for."""
