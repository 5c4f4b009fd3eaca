"""Rules for a job that runs, and trains wrongly."""
