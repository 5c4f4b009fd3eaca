"""Real jobs on real ranks: each fault draws its finding in time, and no healthy look-alike draws any."""

import importlib.util
import re
from typing import NamedTuple

import pytest

from support.training import rig

HEALTHY, FAULTY = rig.jobs("healthy"), rig.jobs("faulty")
# Each of their ranks spends seconds on importing a library, or on compiling.
SLOW = re.compile("trainer|deepspeed|lora|lightning|compiled|accelerate|after_prepare")
FIRES = {
    (DIVERGED := "weights-diverged"): pytest.mark.fires("weights-diverged"),
    (NOT_FINITE := "not-finite"): pytest.mark.fires("not-finite"),
    (DUPLICATED := "data-duplicated"): pytest.mark.fires("data-duplicated"),
    (UNSHUFFLED := "data-not-reshuffled"): pytest.mark.fires("data-not-reshuffled"),
}


class Expected(NamedTuple):
    code: str
    says: str
    ranks: tuple[int, ...] = (0, 1)
    by_step: int = 64  # Within 64 steps of the fault, or in the second epoch.
    world: int = 2


EXPECTED = {
    "trainer_computes_the_loss_unwrapped": Expected(DIVERGED, "goes round Dist"),
    "unwrapped_after_prepare": Expected(DIVERGED, "goes round Dist"),
    "adapter_patched_into_forward": Expected(DIVERGED, "goes round Dist.*differ: head.weight and head.bias"),
    "loss_method_of_the_module": Expected(DIVERGED, "goes round Dist"),
    "moved_after_wrapping": Expected(DIVERGED, "equal before step 11.*after you move it", (), 11 + 64),
    "checkpointed_model_is_called_unwrapped": Expected(DIVERGED, "goes round Dist"),
    "bypassed_late": Expected(DIVERGED, "goes round Dist.*steps 120 to", by_step=120 + 64),
    "no_sync_never_ends": Expected(DIVERGED, "under `no_sync`"),
    "last_batch_of_the_epoch_is_not_synced": Expected(DIVERGED, "under `no_sync`.*of step 31", by_step=31 + 64),
    "first_micro_batch_is_synced": Expected(DIVERGED, "last micro-batch"),
    "sync_is_set_after_the_forward_pass": Expected(DIVERGED, "last micro-batch.*require_backward_grad_sync"),
    "one_of_two_wrappers_is_bypassed": Expected(DIVERGED, "goes round Dist"),
    "scheduler_follows_each_ranks_own_loss": Expected(DIVERGED, "learning rates differ", (), 3 + 64),
    "optimizer_normalises_a_zero_gradient": Expected(NOT_FINITE, r"update .* step 1\..*first is body.weight", ()),
    "head_outside_the_wrapper": Expected(DIVERGED, r"outside Dist.*\[1, 8\]"),
    "critic_is_not_wrapped": Expected(DIVERGED, "outside Dist"),
    "unfrozen_after_wrapping": Expected(DIVERGED, "frozen when.*differ: body.weight and body.bias", by_step=21 + 64),
    "layer_added_after_wrapping": Expected(DIVERGED, "joined the model.*1.weight and 1.bias"),
    "deepspeed_with_a_rate_for_each_rank": Expected(DIVERGED, "learning rates differ.*body.weight", ()),
    "never_wrapped": Expected(DIVERGED, "not wrapped"),
    "scheduler_on_the_main_rank": Expected(DIVERGED, "0.05 on ranks 1-2 and 0.025 on rank 0", (0,), 91 + 64, 3),
    "weights_loaded_on_the_main_rank": Expected(DIVERGED, "only rank 0 loaded weights", (0,)),
    "optimizer_loaded_on_the_main_rank": Expected(DIVERGED, "only rank 0 loaded optimizer state", (0,)),
    "gradients_clipped_on_the_main_rank": Expected(DIVERGED, "gradients differ.*after the backward", (0,), world=3),
    "bit_flip": Expected(DIVERGED, r"hardware.*differ: head.weight\..*rankcall test", (2,), 101 + 64, 3),
    "fsdp2_replicas_with_their_own_seeds": Expected(DIVERGED, "not equal when training began.*one seed", ()),
    "lightning_unfreezes_a_layer": Expected(DIVERGED, "frozen when.*network.body.weight", by_step=21 + 64),
    "nan_in_one_batch": Expected(NOT_FINITE, "loss of rank 1 .* step 100.*first is body.weight", (1,), 100 + 64, 3),
    "nan_in_one_batch_under_fsdp2": Expected(NOT_FINITE, r"loss of rank 1 .* step 5\..*first is body.weight", (1,)),
    "nan_in_one_batch_under_deepspeed": Expected(NOT_FINITE, r"loss of rank 1 .* step 5\.", (1,)),
    "root_of_zero": Expected(NOT_FINITE, "gradients became .* step 12.*was finite", ()),
    "adam_on_fp16_weights": Expected(NOT_FINITE, r"update .* step 1\..*eps", ()),
    "scaler_skips_every_step": Expected(NOT_FINITE, "skips every step"),
    "workers_each_read_the_stream": Expected(DUPLICATED, "2 workers.*get_worker_info"),
    "workers_copy_one_generator": Expected(DUPLICATED, "2 workers.*worker_init_fn"),
    "ranks_each_read_the_stream": Expected(DUPLICATED, "So were their losses.*IterableDataset"),
    "sampler_knows_nothing_of_ranks": Expected(DUPLICATED, "whole batch.*DistributedSampler"),
    "sampler_has_the_wrong_rank": Expected(DUPLICATED, "global rank", (0, 2), world=3),
    "fsdp2_without_a_sampler": Expected(DUPLICATED, "DistributedSampler"),
    "deepspeed_without_a_sampler": Expected(DUPLICATED, "DistributedSampler"),
    "epoch_is_never_set": Expected(UNSHUFFLED, "set_epoch", by_step=40),
    "endless_loader_never_sets_the_epoch": Expected(UNSHUFFLED, "set_epoch", by_step=40),
    "seeded_at_every_epoch": Expected(UNSHUFFLED, "once before the first epoch", by_step=40),
}


def cases(names):
    for name in names:
        absent = "lightning" in name and not importlib.util.find_spec("lightning")
        marks = [pytest.mark.skipif(absent, reason="needs Lightning"), *[pytest.mark.slow] * bool(SLOW.search(name))]
        yield pytest.param(name, marks=[*marks, *([FIRES[EXPECTED[name].code]] if name in EXPECTED else [])])


@pytest.mark.spares("weights-diverged", "not-finite", "data-duplicated", "data-not-reshuffled")
@pytest.mark.parametrize("name", list(cases(HEALTHY)))
def test_a_healthy_look_alike_draws_nothing(tmp_path, name):
    watched = 'import sys; assert sys.modules["_rankcall_probe.training"].steps()\n'  # Or silence would prove nothing.
    outcome = rig.run(tmp_path, HEALTHY[name] + watched)
    assert rig.findings(outcome) == []


@pytest.mark.spares("weights-diverged")
@pytest.mark.parametrize("name", ["local_sgd_averaged_once_at_the_end", "experts"])
def test_without_a_flight_recorder_an_exchange_by_hand_is_not_ruled_out(tmp_path, name):
    assert rig.findings(rig.run(tmp_path, HEALTHY[name], env={"TORCH_FR_BUFFER_SIZE": "0"})) == []


@pytest.mark.parametrize("name", list(cases(FAULTY)))
def test_a_fault_is_named_in_time_with_its_cause_ranks_and_line(tmp_path, name):
    expected = EXPECTED[name]
    outcome = rig.run(tmp_path, FAULTY[name], expected.world)
    [finding] = rig.findings(outcome, expected.by_step)
    assert (finding.code, tuple(finding.ranks)) == (expected.code, expected.ranks), finding
    assert re.search(expected.says, " ".join([finding.summary, *finding.evidence, finding.fix])), finding
    assert outcome.marked() <= outcome.lines(finding), finding
    assert [each.code for each in rig.findings(outcome)] == [expected.code]
