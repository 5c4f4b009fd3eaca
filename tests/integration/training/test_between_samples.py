"""Between two samples the hooks only keep a tally. What the checks learn from it is still exact to the step."""

import random

import pytest

from rankcall.model.training import Lapse, Order, Print, Spoilt

from support.training import rig


@pytest.mark.parametrize("seed", range(2))
def test_each_sample_tells_of_the_latest_steps_that_were_not_reduced(tmp_path, seed):
    chance = random.Random(seed)
    # Most steps next to a sample are among them, since there the tally is handed back and forth.
    steps = {*chance.sample(range(66, 600), 12), *(29 * number + chance.randint(-2, 2) for number in range(3, 20))}
    lapses = {step: chance.choice(["bypassed", "synced_early"]) for step in sorted(steps)}
    source = f"""
        from kit import *
        model, optimizer = wrapped()
        for step, batch in enumerate(own_batches(600), 1):
            lapse = {lapses}.get(step)
            with model.no_sync():
                loss_of((model.module if lapse else model)(batch)).backward()
            loss_of((model.module if lapse == "bypassed" else model)(batch)).backward()
            if lapse == "synced_early":
                with model.no_sync():
                    loss_of(model(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    expected, latest = {}, None
    for step in range(1, 601):
        if why := lapses.get(step):
            latest = Lapse(why, latest.first if lapses.get(step - 1) == why else step, step)
        if step <= 64 or step % 29 == 0:
            expected[step] = latest
    prints = [each for each in rig.run(tmp_path, source).samples if isinstance(each, Print) and each.rank == 1]
    assert {each.step: each.lapse for each in prints} == expected


def test_the_step_of_the_first_bad_loss_is_exact_wherever_it_falls(tmp_path):
    steps = [86, 87, 88, 115, 116, 117, 150]  # The last is after the last sample.
    source = f"""
        from kit import *
        kept = []
        for bad in {steps}:
            kept.append((model := Network(), optimizer := sgd(model)))
            for step in range(1, 160):
                loss_of(model(torch.ones(4, 8))).backward()
                train(model, optimizer, [torch.full((4, 8), torch.nan if step == bad else 1.0)])
    """
    samples = rig.run(tmp_path, source, world=1).samples
    assert [each.loss_from for each in samples if isinstance(each, Spoilt)] == steps


@pytest.mark.parametrize(("batches", "told"), [(100, 1), (99, 0)])
def test_a_long_pass_counts_as_complete_only_with_its_last_batch(tmp_path, batches, told):
    """The loop never asks for one more, so the loader cannot say that it is at its end."""
    source = f"""
        import itertools
        from kit import *
        model, optimizer = wrapped()
        loader = DataLoader(data := dataset(800), 4, sampler=DistributedSampler(data))
        for _ in range(2):
            train(model, optimizer, (batch for (batch,) in itertools.islice(loader, {batches})))
    """
    assert sum(isinstance(each, Order) and each.rank == 0 for each in rig.run(tmp_path, source).samples) == told


def test_a_read_that_a_gpu_finishes_late_is_taken_at_the_next_backward_pass(tmp_path):
    """The GPU is made up: each read gets an event, and the script says when the events are done."""
    source = """
        import types
        from kit import *
        device, events = sys.modules["_rankcall_probe.training.device"].Device, []

        def read(self, *arguments, original=device.read):
            original(self, *arguments)
            events.append(event := types.SimpleNamespace(done=False, query=lambda: event.done))
            self.reads[-1][0].append(event)

        device.read = read
        model, optimizer = wrapped()
        for step, batch in enumerate(own_batches(200), 1):
            if finishes := step % 4 == 0:
                for event in events:
                    event.done = True
            loss_of(model(batch * (torch.nan if step == 118 else 1))).backward()
            assert not (finishes and sys.modules["_rankcall_probe.training.hooks"]._checks.device.reads), step
            optimizer.step()
            optimizer.zero_grad()
    """
    samples = [each for each in rig.run(tmp_path, source).samples if each.rank == 0]
    assert [each.step for each in samples if isinstance(each, Print)] == [*range(1, 65), 87, 116, 145, 174]
    assert [each.loss_from for each in samples if isinstance(each, Spoilt)] == [118]


BACKWARD_PASSES = {
    "a loss with a dimension": "loss.reshape(1).backward()",
    "more losses than the tally holds": "[loss.backward(retain_graph=True) for _ in range(40 * (90 < step) + 1)]",
    "a penalty's gradient": "torch.autograd.grad(other.square().sum(), other); loss.backward()",
    "an infinite penalty's gradient": "torch.autograd.grad(other.sum() * torch.inf, other); loss.backward()",
}


def test_other_backward_passes_do_not_move_the_step_of_the_first_bad_loss(tmp_path):
    source = f"""
        from kit import *
        kept, other = [], torch.ones(2, requires_grad=True)
        for backward in {list(BACKWARD_PASSES.values())}:
            kept.append((model := Network(), optimizer := sgd(model)))
            for step in range(1, 120):
                loss = loss_of(model(torch.full((4, 8), torch.nan if step == 105 else 1.0))) / 100
                exec(backward)
                optimizer.step()
                optimizer.zero_grad()
    """
    samples = rig.run(tmp_path, source, world=1).samples
    assert [each.loss_from for each in samples if isinstance(each, Spoilt)] == [105] * len(BACKWARD_PASSES)


@pytest.mark.parametrize(("shape", "heard"), [((), set()), ((1,), {"backward"})])
def test_an_ordinary_step_does_not_reach_the_checks(tmp_path, shape, heard):
    """A loss with a dimension goes the way of a GPU's, which the checks must copy."""
    source = f"""
        from kit import *
        model, optimizer = wrapped()
        loader, heard = DataLoader(data := dataset(1600), 4, sampler=DistributedSampler(data)), set()

        def note(frame, event, argument):
            if event == "call" and frame.f_back.f_code.co_name == "hear":
                heard.add(frame.f_code.co_name)

        for step, (batch,) in enumerate(loader, 1):
            sys.setprofile(note if 87 < step < 116 else None)
            loss_of(model(batch)).reshape({shape}).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert heard == {heard}, heard
    """
    prints = [each for each in rig.run(tmp_path, source).samples if isinstance(each, Print) and each.rank == 0]
    assert [(each.step, each.lapse) for each in prints[64:]] == [(step, None) for step in (87, 116, 145, 174)]
