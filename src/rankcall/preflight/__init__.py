"""Checks the hosts, and the network between them, before any rank starts."""
