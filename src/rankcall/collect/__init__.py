"""Reads facts about hosts, networks, GPUs, processes and logs. Judges nothing."""
