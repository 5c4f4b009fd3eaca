"""The nouns that all other packages share: requests, plans, evidence and findings."""
