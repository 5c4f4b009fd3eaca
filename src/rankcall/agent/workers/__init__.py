"""Starts and stops this node's ranks."""
