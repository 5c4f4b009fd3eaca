"""Rules for the roll call."""
