"""Hangs that are proven, on real Gloo ranks."""

import pytest

from support.hangs.rig import run

MISMATCHES = {
    "other collective": (
        """
        if RANK == 1:
            dist.all_reduce(torch.ones(2))  # blame
        dist.barrier()  # blame
        """,
        [1],
        "rank 1 called all_reduce while ranks 0, 2 called barrier",
    ),
    "other size, on which Gloo aborts": (
        "dist.all_reduce(torch.ones(1001 if RANK == 2 else 1000))  # blame\ndist.barrier()",
        [2],
        "rank 2 gave [1001] float32",
    ),
    "other type": (
        "dist.all_reduce(torch.ones(64, dtype=torch.float64 if RANK == 0 else None))  # blame\ndist.barrier()",
        [0],
        "rank 0 gave [64] float64",
    ),
    "asynchronous, and waited for later": (
        """
        ones = torch.ones(4)
        work = dist.barrier(async_op=True) if RANK == 2 else dist.all_reduce(ones, async_op=True)  # blame
        work.wait()
        """,
        [2],
        "rank 2 called barrier",
    ),
    "functional collectives, whose wait no wrapper sees": (
        """
        import torch.distributed._functional_collectives as functional
        if RANK == 0:
            functional.broadcast(torch.ones(2), 1, dist.group.WORLD).sum().item()  # blame
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).sum().item()  # blame
        """,
        [0],
        "rank 0 called",
    ),
    "in a group that was made again": (
        """
        dist.all_reduce(torch.ones(3))
        dist.destroy_process_group()
        join("again")
        dist.barrier() if RANK else dist.all_reduce(torch.ones(3))  # blame
        """,
        [0],
        "rank 0 called all_reduce",
    ),
    "object gather against a tensor gather of the same size": (
        """
        if RANK == 1:
            dist.all_gather([torch.zeros(1).long() for _ in range(WORLD)], torch.tensor([3]))  # blame
        dist.all_gather_object([None] * WORLD, "x" * 50)  # blame
        dist.barrier()
        """,
        [1],
        "rank 1",
    ),
    "both receive first": (
        """
        if RANK < 2:
            dist.recv(torch.ones(1), 1 - RANK)  # blame
        dist.barrier()
        """,
        [0, 1],
        "cycle: ranks 0-1 in recv",
    ),
    "tags differ": (
        """
        if RANK == 0:
            dist.send(torch.ones(1), 1, tag=1)  # blame
        if RANK == 1:
            dist.irecv(torch.ones(1), 0, tag=2).wait()  # blame
        dist.barrier()
        """,
        [0, 1],
        "cycle",
    ),
    "groups used in opposite orders": (
        """
        other = dist.new_group()
        if RANK == 2:
            dist.barrier(other)  # blame
        dist.barrier()  # blame
        """,
        [2],
        "cycle",
    ),
    "a group made on one rank only": (
        """
        if RANK == 0:
            dist.new_group()  # blame
        dist.barrier()  # blame
        """,
        [0],
        "rank 0 in new_group",
    ),
    "a cycle through DDP's backward, beside a progress bar's thread": (
        """
        import tqdm
        bar = tqdm.tqdm(total=1)
        model = DDP(torch.nn.Linear(2, 2))
        if RANK == 1:
            dist.recv(torch.ones(1), 0)  # blame
        model(torch.ones(2)).sum().backward()  # blame
        """,
        None,
        "cycle",
    ),
}


@pytest.mark.fires("collective-mismatch")
@pytest.mark.parametrize("case", MISMATCHES)
def test_ranks_out_of_step_are_stopped_with_both_lines(tmp_path, case):
    source, culprits, words = MISMATCHES[case]
    outcome = run(tmp_path, source)
    cause = outcome.cause
    assert cause.code == "collective-mismatch", (cause, outcome.log)
    assert cause.certainty == "proven" or "object" in case
    assert words in cause.summary
    assert list(cause.ranks) == culprits if culprits else 1 in cause.ranks
    assert outcome.lines(cause) >= outcome.marked() if "object" not in case else outcome.lines(cause) & outcome.marked()


def test_two_ranks_have_no_majority_so_both_sides_are_shown(tmp_path):
    outcome = run(tmp_path, "if RANK:\n    dist.all_reduce(torch.ones(2))  # blame\ndist.barrier()  # blame", world=2)
    assert outcome.cause.code == "collective-mismatch"
    assert not outcome.cause.ranks
    assert outcome.lines(outcome.cause) == outcome.marked()


def test_the_annotated_method_is_named_instead_of_its_collective(tmp_path):
    source = """
        if RANK == 0:
            with sys.modules["_rankcall_probe"].annotate("save_state"):
                dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    assert run(tmp_path, source).cause.summary.startswith("`save_state` was called on rank 0 only")


def test_an_exception_that_led_into_a_collective_is_shown(tmp_path):
    source = """
        try:
            {0: 1, 2: 1}[RANK]
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
    """
    cause = run(tmp_path, source).cause
    assert list(cause.ranks) == [1]
    assert "Rank 1: it is handling KeyError: 1." in cause.evidence


@pytest.mark.parametrize("library", ["accelerate", "rankcall"])
def test_in_debug_mode_the_odd_rank_is_named_instead_of_all_that_raise(tmp_path, library):
    source = f"""
        from {library} import Accelerator
        Accelerator(cpu=True).gather(torch.ones(2 if RANK == 1 else 3))  # blame
    """
    outcome = run(tmp_path, source, env={"ACCELERATE_DEBUG_MODE": "1", "LOCAL_WORLD_SIZE": "3"})
    assert outcome.cause.summary.startswith("`gather` got different data: rank 1 gave"), outcome.cause
    assert (outcome.cause.ranks, outcome.lines(outcome.cause)) == ([1], outcome.marked())


def test_a_mismatch_that_returns_wrong_values_is_a_warning(tmp_path):
    outcome = run(tmp_path, "dist.all_reduce(torch.ones(4, dtype=torch.int32 if RANK == 1 else None))  # blame")
    [warning] = outcome.findings
    assert outcome.succeeded
    assert (warning.code, list(warning.ranks), outcome.lines(warning)) == ("collective-mismatch", [1], outcome.marked())


MODELS = {
    "wider": ("torch.nn.Linear(4, 9 if RANK == 2 else 8)", [2]),
    "wider on rank 0, which DDP takes for right": ("torch.nn.Linear(4, 9 if RANK == 0 else 8)", [0]),
    "one parameter fewer": ("torch.nn.Linear(4, 8, bias=RANK != 1)", [1]),
    "other type, which DDP does not check": ("torch.nn.Linear(4, 8, dtype=torch.float64 if RANK == 0 else None)", [0]),
}


@pytest.mark.fires("model-mismatch")
@pytest.mark.parametrize("case", MODELS)
def test_the_rank_with_another_model_is_named(tmp_path, case):
    model, culprits = MODELS[case]
    outcome = run(tmp_path, f"model = DDP({model})  # blame\ndist.barrier()")
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("model-mismatch", culprits), outcome.cause
    assert outcome.lines(outcome.cause) == outcome.marked()


@pytest.mark.spares("model-mismatch")
@pytest.mark.parametrize(
    "call", ["all_gather_object([None] * 3, 'config')", "all_gather(list(torch.arange(3).split(1)), torch.tensor([7]))"]
)
def test_equal_models_are_not_blamed_when_ddp_counts_another_calls_data(tmp_path, call):
    outcome = run(tmp_path, f"if RANK == 1:\n    dist.{call}  # blame\nDDP(torch.nn.Linear(4, 8))  # blame")
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("collective-mismatch", [1]), outcome.cause
    assert outcome.lines(outcome.cause) == outcome.marked()


DEPARTURES = {
    "exits": "if RANK == 1:\n    sys.exit()  # blame\ndist.barrier()  # blame",
    "exits with the built-in": "if RANK == 1:\n    exit()  # blame\ndist.barrier()  # blame",
    "exits with no exit handlers": "if RANK == 1:\n    os._exit(0)\ndist.barrier()  # blame",
    "destroys its group and stays": """
        if RANK == 1:
            dist.destroy_process_group()
            time.sleep(600)
        dist.barrier()  # blame
    """,
    "is needed for a recv": """
        if RANK == 0:
            dist.recv(torch.ones(1), 1)  # blame
        elif RANK == 2:
            time.sleep(600)
    """,
    "is needed for a new group": "if RANK != 1:\n    dist.new_group()  # blame",
}


@pytest.mark.fires("rank-left-early")
@pytest.mark.parametrize("case", DEPARTURES)
def test_a_rank_that_leaves_is_named_instead_of_those_that_miss_it(tmp_path, case):
    outcome = run(tmp_path, DEPARTURES[case])
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("rank-left-early", [1]), outcome.cause
    assert outcome.lines(outcome.cause) >= outcome.marked()


def test_a_rank_that_never_joins_is_named(tmp_path):
    outcome = run(tmp_path, "if RANK != 1:\n    join()  # blame", joined=False)
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("rank-left-early", [1])
    assert "init_process_group" in outcome.cause.summary


OWN_FAILURES = {
    "exits with a status": "if RANK == 1:\n    sys.exit(3)\ndist.barrier()",
    "raises SystemExit with a status": "if RANK == 1:\n    raise SystemExit(3)\ndist.barrier()",
    "raises, and cleans up first": """
        try:
            {0: 1, 2: 1}[RANK]
            dist.barrier()
        finally:
            dist.destroy_process_group()
    """,
    "aborts": "if RANK == 1:\n    os.abort()\ndist.barrier()",
}


@pytest.mark.spares("rank-left-early", "collective-mismatch")
@pytest.mark.parametrize("case", OWN_FAILURES)
def test_a_crash_is_not_taken_for_a_hang(tmp_path, case):
    cause = run(tmp_path, OWN_FAILURES[case]).cause
    assert list(cause.ranks) == [1], cause
    # On a very busy host, the verdict is due before such a rank's exit status is known.
    assert cause.code == "rank-crashed" or ("SystemExit" in case and cause.certainty == "likely"), cause
