import pytest

from rankcall.probe.training.run import next_sample
from rankcall.probe.training.traffic import Traffic, traffic_since


def entry(name, *shape, at=10, record=0):
    return {"profiling_name": name, "input_sizes": [shape], "time_created_ns": at, "record_id": record}


@pytest.mark.parametrize(
    ("entries", "level"),
    [
        ([entry("nccl:all_reduce_barrier", 1), entry("gloo:all_reduce"), entry("nccl:_all_gather_base", 8)], "METRICS"),
        ([entry("nccl:all_to_all", 999, at=4), entry("gloo:barrier", record=1)], "METRICS"),
        ([entry("nccl:all_reduce", 3, 3)], "REPLICATION"),
        ([entry("gloo:all_reduce", record=500)], "REPLICATION"),  # What the ring has lost may have been large.
        ([entry("nccl:_reduce_scatter_base", 999)], "SHARDING"),
        ([entry("nccl:send 0->1", 1)], "ANYTHING"),
        ([entry("nccl:coalesced")], "ANYTHING"),
    ],
)
def test_the_largest_exchange_since_a_time_sets_the_level(entries, level):
    assert traffic_since(lambda: [entries], since_ns=5, few=8) is Traffic[level]


def test_traffic_that_is_not_recorded_may_be_anything():
    assert traffic_since(lambda: None, 0, 8) is Traffic.ANYTHING


def test_two_samples_follow_any_step_within_64():
    assert max(next_sample(next_sample(step)) - step for step in range(5000)) <= 64
