"""Turns log text and Flight Recorder dumps into evidence. `reader.Reader` is the way in."""
