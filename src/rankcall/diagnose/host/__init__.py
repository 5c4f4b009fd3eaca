"""Rules for preflight's facts about each host."""
