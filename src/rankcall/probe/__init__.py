"""Runs inside each rank and reports to its agent. Standard library only, Python 3.8 and later."""
