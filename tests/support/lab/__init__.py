"""Real multi-host jobs in network namespaces, healthy and broken, and what must come of each."""
