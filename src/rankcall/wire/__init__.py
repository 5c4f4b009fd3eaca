"""Framed, typed and versioned messages between agents, their authentication, and the I/O beneath them."""
