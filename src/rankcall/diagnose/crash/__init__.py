"""Rules for a job in which a rank has failed."""
