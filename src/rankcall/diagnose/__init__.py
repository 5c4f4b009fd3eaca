"""Pure rules that turn evidence into findings: no I/O and no clock."""
