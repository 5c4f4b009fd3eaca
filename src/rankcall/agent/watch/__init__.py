"""The agent under `rankcall watch`, where another launcher starts the ranks."""
