"""Reads what the BERT examples print."""

import re

RESULT = re.compile(r"rank (\d+) of (\d+): first loss (\S+) last loss (\S+) checksum (\S+)")


def assert_trained(output, world):
    """Every rank has learnt, and all have ended with the same weights."""
    results = RESULT.findall(output)
    assert sorted((int(rank), int(of)) for rank, of, *_ in results) == [(rank, world) for rank in range(world)], output
    assert all(float(last) < float(first) - 1 for *_, first, last, _ in results), results
    assert len({checksum for *_, checksum in results}) == 1, results
