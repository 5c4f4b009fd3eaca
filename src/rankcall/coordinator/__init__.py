"""Hears all agents: pure state machines, and a thin asyncio driver."""
