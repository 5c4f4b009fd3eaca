"""Works out from parsed logs which ranks there were, and how each ended."""
