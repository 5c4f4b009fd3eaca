"""Rules for a job whose ranks wait for each other."""
