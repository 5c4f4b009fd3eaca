"""The agent's end of the probes: what it knows of each rank on its node."""
