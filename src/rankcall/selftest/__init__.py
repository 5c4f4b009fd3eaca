"""`rankcall test`: real collectives and a short training, and the rules for their results."""
