"""The flag tables. A row gives a flag's spellings, its config key, its help text and its line in the reference."""
