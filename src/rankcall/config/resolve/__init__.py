"""Turns the settings from all sources into a Request."""
