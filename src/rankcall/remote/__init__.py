"""Starts agents on other hosts."""
