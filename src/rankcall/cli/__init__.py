"""A short file per command."""
