"""Rules about the job as a whole: what its ranks are doing, and that all of them have stalled."""
