"""One node's life: join, preflight, start, watch, stop."""
