"""`rankcall explain` on logs and dumps: parse them, reconstruct the job, and apply the rules."""
