"""Reads settings from the command line, from files and from the hardware."""
