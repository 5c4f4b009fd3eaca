"""Experiments that the agents of a job run together."""
