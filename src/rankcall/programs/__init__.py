"""What rankcall runs in the ranks' Python. Loaded by path, since rankcall may not be installed there."""
