"""The training checks leave a job as it is, and their findings reach the user through the real launcher."""

import json
import subprocess
import sys
import textwrap

import pytest

from rankcall.model.codes import Code
from rankcall.model.training import Batches, Print, Spoilt

from support.launching import free_port
from support.training import rig

FAULTY = rig.jobs("faulty")
CODES = frozenset([Code.WEIGHTS_DIVERGED, Code.NOT_FINITE, Code.DATA_DUPLICATED, Code.DATA_NOT_RESHUFFLED])

# After each job it writes down all that a job could notice: weights, batches, random states, collectives and graphs.
RECORDING_JOB = """
    import hashlib, json, random, warnings, numpy, torch, torch.distributed as dist, faulty, healthy, kit
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def note(*things):
        for thing in things:
            plain = thing.to_local() if hasattr(thing, "to_local") else thing
            seen.update(repr(plain.tolist() if isinstance(plain, torch.Tensor) else plain).encode())

    random.seed(0), numpy.random.seed(0), dist.init_process_group("gloo")
    forward, results = kit.Network.forward, {}
    kit.Network.forward = lambda self, batch: note(batch) or forward(self, batch)
    for job in [
        healthy.accumulation_and_validation, healthy.gan, healthy.fp16, healthy.fsdp2_with_replicas,
        healthy.persistent_workers, faulty.checkpointed_model_is_called_unwrapped, faulty.seeded_at_every_epoch,
        faulty.head_outside_the_wrapper, faulty.root_of_zero, healthy.compiled,
    ]:
        seen = hashlib.sha256()
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: note(*optimizer.param_groups[0]["params"]))
        if job is healthy.compiled:
            hook.remove()
            kit.Network.forward = forward
        with warnings.catch_warnings(record=True) as warned:
            model = job()
        hook.remove()
        note(*(model.parameters() if model else ()), torch.get_rng_state(), random.getstate(), numpy.random.rand())
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        results[job.__name__] = [seen.hexdigest(), collectives, [str(each.message) for each in warned]]
    counters = torch._dynamo.utils.counters
    results["compiler"] = [dict(counters["stats"]), sum(counters["graph_break"].values()), sys.getprofile()]
    pathlib.Path(f"{sys.argv[1]}-{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
"""


def test_weights_batches_random_states_collectives_and_graphs_are_those_of_torchrun(bench):
    bench.script(rig.FIND_KIT + textwrap.dedent(RECORDING_JOB))
    ours = bench.start("torchrun --nproc_per_node 2 job.py ours")
    control = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    subprocess.run([*control, "job.py", "theirs"], cwd=bench.folder, check=True, capture_output=True)
    ours.succeeds()
    assert {"weights-diverged", "not-finite", "data-not-reshuffled"} <= set(ours.codes)  # The checks were at work.
    for rank in range(2):
        watched, plain = (json.loads((bench.folder / f"{who}-{rank}.json").read_text()) for who in ("ours", "theirs"))
        assert watched == plain


def test_two_nodes_both_hear_of_a_fault_in_a_job_of_three_steps(bench):
    bench.script(
        f"""
        sys.path.insert(0, {str(rig.FOLDER)!r})
        from kit import *
        dist.init_process_group("gloo")
        model, optimizer = wrapped()
        for batch in own_batches(3):
            update(loss_of(model.module(batch)), optimizer)
        """
    )
    for node in [bench.node(0), bench.node(1)]:
        node.succeeds()
        finding = node.finding("weights-diverged")
        assert (finding["severity"], finding["ranks"]) == ("warning", [0, 1])
        assert [(place["line"], place["text"]) for place in finding["locations"]] == [
            (bench.line_of("model.module"), "update(loss_of(model.module(batch)), optimizer)")
        ]


def test_ignoring_a_code_turns_its_check_off_in_the_rank(tmp_path):
    outcome = rig.run(tmp_path, FAULTY["root_of_zero"], ignore=frozenset([Code.WEIGHTS_DIVERGED]))
    assert {type(sample) for sample in outcome.samples} == {Spoilt, Batches}


def test_with_every_code_ignored_no_operation_is_added_and_steps_are_still_counted(tmp_path):
    source = """
        from kit import *
        model, optimizer = wrapped()
        with torch.profiler.profile() as profile:
            for batch in own_batches(5):
                model(batch).mean().backward()
                optimizer.step()
        os.write(1, b"stacks: %d\\n" % sum(event.name == "aten::stack" for event in profile.events()))
        os.write(1, b"steps: %d\\n" % sys.modules["_rankcall_probe.training"].steps())
    """
    outcome = rig.run(tmp_path, source, ignore=CODES)
    assert not outcome.samples
    assert outcome.log.count("stacks: 5\n") == outcome.log.count("steps: 5\n") == 2  # The loader's own five.


def test_optimizers_that_take_turns_or_wrap_each_other_count_as_one_step(tmp_path):
    source = """
        from kit import *
        from torch.distributed.optim import ZeroRedundancyOptimizer
        first, second = DDP(Network()), DDP(Network())
        optimizers = [sgd(first), ZeroRedundancyOptimizer(second.parameters(), torch.optim.AdamW)]
        for batch in own_batches(7):
            loss_of(second(first(batch))).backward()
            for optimizer in optimizers:
                optimizer.step()
        os.write(1, b"steps: %d\\n" % sys.modules["_rankcall_probe.training"].steps())
    """
    outcome = rig.run(tmp_path, source)
    assert outcome.log.count("steps: 7\n") == 2
    assert [sample.step for sample in outcome.samples if isinstance(sample, Print)].count(7) == 4


def test_steps_between_samples_are_counted_when_a_second_optimizer_joins_late(tmp_path):
    source = """
        from kit import *
        first, second = DDP(Network()), DDP(Network())
        optimizers = [sgd(first), sgd(second)]
        for step, batch in enumerate(own_batches(180), 1):
            loss_of(second(first(batch))).backward()
            for optimizer in optimizers[: 2 if 100 < step <= 103 else 1]:
                optimizer.step()
            first.zero_grad(), second.zero_grad()
        os.write(1, b"steps: %d\\n" % sys.modules["_rankcall_probe.training"].steps())
    """
    outcome = rig.run(tmp_path, source)
    assert outcome.log.count("steps: 180\n") == 2
    steps = [sample.step for sample in outcome.samples if isinstance(sample, Print) and sample.rank == 0]
    assert steps == [*range(1, 65), 87, 1, 2, 3, 116, 145, 174]


@pytest.mark.parametrize("step", [88, 117])
def test_a_nan_that_never_reaches_the_loss_is_found_within_64_steps(tmp_path, step):
    source = f"""
        from kit import *
        model = Network()
        model.spare = torch.nn.Parameter(torch.ones(2))
        optimizer = sgd(model)
        for step in range(1, 250):
            train(model, optimizer, [torch.ones(4, 8)])
            if step == {step}:
                model.spare.data.fill_(torch.nan)
    """
    [spoilt] = [each for each in rig.run(tmp_path, source, world=1).samples if isinstance(each, Spoilt)]
    assert spoilt.first == "model.spare" and spoilt.after <= step < spoilt.step <= step + 64


def test_an_exception_in_one_check_ends_that_check_with_a_note(tmp_path):
    breakage = 'sys.modules["_rankcall_probe.training.device"].Device.checksums = lambda *_: 1 / 0\n'
    outcome = rig.run(tmp_path, breakage + FAULTY["root_of_zero"])
    note, warning = rig.findings(outcome)
    assert (note.code, note.severity, warning.code) == ("watch-degraded", "note", "not-finite")
    assert "weights-diverged" in note.summary and "ZeroDivisionError" in note.evidence[0]


def test_the_checks_keep_nothing_of_the_script_alive_and_leave_nothing_in_its_pickles(tmp_path):
    source = """
        import gc, pickle, weakref
        from kit import *
        model, optimizer = wrapped()
        train(model.module, optimizer, own_batches(9))
        assert b"rankcall" not in pickle.dumps([model, optimizer])
        assert not any(map(weakref.getweakrefs, model.parameters()))  # torch's swap_tensors would refuse them.
        references = [weakref.ref(each) for each in (model, optimizer, *model.parameters())]
        del model, optimizer
        gc.collect()
        assert not any(reference() is not None for reference in references)
    """
    assert rig.run(tmp_path, source).samples


@pytest.mark.fires("not-finite")
@pytest.mark.parametrize(("keeps_weights", "certainty"), [(True, "proven"), (False, "likely")])
def test_one_rank_without_a_group_is_judged_on_the_steps_after_its_last_sample(bench, keeps_weights, certainty):
    bench.script(
        f"""
        sys.path.insert(0, {str(rig.FOLDER)!r})
        import gc
        from kit import *
        def main():
            model = Network()
            optimizer = sgd(model)
            train(model, optimizer, [torch.ones(4, 8) * (torch.nan if step == 70 else 1) for step in range(1, 80)])
            return optimizer if {keeps_weights} else None
        kept = main()
        gc.collect()
        """
    )
    finding = bench.start("launch --num_processes 1 job.py").succeeds().finding("not-finite")
    assert finding["summary"] == "The loss of rank 0 has been NaN or infinite since step 70."
    assert finding["certainty"] == certainty
