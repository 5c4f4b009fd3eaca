"""Facts about running processes."""
