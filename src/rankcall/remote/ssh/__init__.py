"""Starts agents over ssh."""
