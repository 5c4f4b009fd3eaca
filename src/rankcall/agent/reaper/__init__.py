"""The process that cleans up after an agent that was killed."""
