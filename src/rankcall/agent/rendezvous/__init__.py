"""The agent's side of the roll call, and its link to the coordinator."""
