"""The ranks of `rankcall test`. The folder is run as a program, by a Python that may have nothing but torch."""
