"""Turns flags, config files, variables and schedulers into a Request, and a Plan into a rank's environment."""
