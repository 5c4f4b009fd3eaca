"""Framed, typed and versioned messages between agents, and their authentication."""
