"""Flight Recorder dumps. The NCCL ones are model-composed after torch's FlightRecorderDetail.hpp."""

import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankcall.logs.parse import recorder_dumps, safe_pickle
from rankcall.model.finding import Refusal

from support.logs import explain, verdict


def entry(number, op="all_reduce", size=8, done=True, line=50, group="0", **more):
    return {
        "pg_id": 0,
        "process_group": (group, "default_pg"),
        "collective_seq_id": number,
        "is_p2p": False,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "frames": [{"name": "main", "filename": "/home/user/train.py", "line": line}],
        **more,
    }


def dump(entries, world=4):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(world)))}}
    return {"version": "2.10", "pg_config": config, "entries": entries}


def explain_dumps(folder, lasts, encode=pickle.dumps, world=4):
    """Each rank has finished two collectives, and then has its own entries."""
    for rank, last in lasts.items():
        (folder / f"nccl_trace_rank_{rank}").write_bytes(encode(dump([entry(1), entry(2), *last], world)))
    return explain(folder)


WAITING = [entry(3, done=False)]


@pytest.mark.parametrize("encode", [pickle.dumps, lambda value: json.dumps(value).encode()])
def test_rank_in_another_collective_is_named_with_its_line(tmp_path, encode):
    odd = [entry(3, "broadcast", done=False, line=40)]
    report = explain_dumps(tmp_path, {0: WAITING, 1: odd, 2: WAITING, 3: WAITING}, encode)
    assert verdict(report) == ("collective-mismatch", [1])
    assert {place.line for place in report.findings[0].locations} == {40, 50}


def test_rank_that_never_issued_the_collective_is_named(tmp_path):
    assert verdict(explain_dumps(tmp_path, {0: WAITING, 1: WAITING, 2: [], 3: WAITING})) == ("rank-stuck", [2])


def test_rank_without_a_dump_is_suspected(tmp_path):
    report = explain_dumps(tmp_path, {0: WAITING, 1: WAITING, 2: WAITING})
    assert verdict(report) == ("rank-stuck", [3])
    assert report.findings[0].certainty.value == "likely"


def test_rank_whose_gpu_stopped_is_named_though_it_issued_everything(tmp_path):
    def finished_up_to(last):
        return [entry(number, done=number <= last) for number in range(3, 9)]

    lasts = {rank: finished_up_to(2 if rank == 1 else 6) for rank in range(4)}
    assert verdict(explain_dumps(tmp_path, lasts)) == ("gpu-stuck", [1])


def test_ranks_that_all_wait_in_one_collective_accuse_nobody(tmp_path):
    assert verdict(explain_dumps(tmp_path, dict.fromkeys(range(4), WAITING))) == ("cause-unknown", [])


def test_finished_collectives_are_healthy_even_if_dumped_at_different_moments(tmp_path):
    assert verdict(explain_dumps(tmp_path, {0: [entry(3)], 1: [], 2: [], 3: [entry(3), entry(4)]})) is None


def test_coalesced_entries_before_a_finished_one_are_not_a_hang(tmp_path):
    batch = [entry(3, "_broadcast_oop", done=False), entry(3, "coalesced")]
    assert verdict(explain_dumps(tmp_path, dict.fromkeys(range(4), batch))) is None


def test_group_made_again_forgets_its_first_life():
    (group,) = recorder_dumps.groups(pickle.dumps(dump([entry(1), entry(2), entry(1, "broadcast", pg_id=1)])))
    assert ([call.op for call in group.calls], group.issued) == (["broadcast"], 1)


def test_pickle_that_would_run_code_is_refused_and_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (path := tmp_path / "trace_0").write_bytes(pickle.dumps(dump([Trap()])))
    with pytest.raises(Refusal, match="more than plain data"):
        explain(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps(dump(WAITING))[:-30], "damaged"),
        (b"\x80\x02" + b"(" * 100_000, "nested"),
        (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "not a string"),  # A key deep enough to crash `hash`.
        (b"\x80\x02]r\xff\xff\xff\x7f.", "no entries"),  # A memo index for which pickle would allocate gigabytes.
        (b"\x80\x04\x8d" + (2**60).to_bytes(8, "little"), "damaged"),
        (pickle.dumps(dump([{"process_group": 7}])), "not those that torch writes"),
        (b'{"version": "2.10", "pg_config": ' + b"[" * 100_000, "cannot be read"),
    ],
    ids=["cut", "marks", "key", "memo", "length", "shape", "json"],
)
def test_bad_dump_is_refused_with_the_reason(tmp_path, data, reason):
    (path := tmp_path / "trace_0").write_bytes(data)
    with pytest.raises(Refusal, match=reason):
        explain(path)


def test_dump_without_a_rank_in_its_name_is_refused(tmp_path):
    (path := tmp_path / "trace.pkl").write_bytes(pickle.dumps(dump(WAITING)))
    with pytest.raises(Refusal, match="must end in its rank"):
        explain(path)


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(PLAIN, st.sampled_from([2, 3, 4, 5]))
def test_plain_data_is_read_as_pickle_reads_it(value, protocol):
    assert safe_pickle.loads(pickle.dumps([value, value], protocol)) == [value, value]
