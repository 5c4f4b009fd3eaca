"""What is saved, and how a save survives a kill or a full disk."""
