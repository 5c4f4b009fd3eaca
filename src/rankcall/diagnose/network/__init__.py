"""Rules for the network paths between nodes."""
