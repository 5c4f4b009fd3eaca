"""Ranks that fall out of step inside Transformers' Trainer, or in a callback that is installed as a package."""

import re

import pytest

from support.hangs.rig import TRANSFORMERS, run

pytestmark = pytest.mark.slow

METER = """\
import torch, torch.distributed as dist
class Meter:
    def on_step_end(self, args, step, control, **_):
        if {condition}:
            dist.all_reduce(torch.ones(1))
"""
LOOP = """
    sys.path.append(os.path.abspath("site-packages"))
    from meter import Meter
    from transformers.trainer_callback import CallbackHandler
    callbacks = CallbackHandler([Meter()], None, None, None, None)
    for step in range(6):
        dist.all_reduce(torch.ones(1))
        if (RANK, step) == {evaluates}:
            dist.barrier()
        callbacks.call_event("on_step_end", None, step, None)
    dist.barrier()
"""


def cause(folder, condition, evaluates=None):
    (folder / "site-packages").mkdir()
    (folder / "site-packages/meter.py").write_text(METER.format(condition=condition))
    return run(folder, LOOP.format(evaluates=evaluates), world=2, imports=TRANSFORMERS).cause


def test_callbacks_call_that_paired_with_the_others_next_is_led_with(tmp_path):
    found = cause(tmp_path, "(dist.get_rank(), step) == (0, 2)")
    assert (found.locations[0].text, list(found.locations[0].ranks)) == ("dist.all_reduce(torch.ones(1))", [0])
    assert "meter.py:5" in found.fix


def test_callback_that_every_rank_runs_is_not_blamed_for_another_ranks_extra_call(tmp_path):
    found = cause(tmp_path, "True", evaluates=(0, 3))
    assert found.code == "collective-mismatch" and "meter.py" not in found.fix


def test_ranks_at_one_line_of_the_script_are_shown_where_they_part_in_the_library(tmp_path):
    source = """
        import transformers

        class Evaluates(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_evaluate = (RANK, state.global_step) == (0, 2)

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16))
        arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=4, report_to="none")
        samples = [{"input_ids": [1, 2], "labels": [1, 2]}] * 64
        trainer = transformers.Trainer(model, arguments, None, samples, samples, callbacks=[Evaluates()])
        trainer.train()  # blame
    """
    env = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    outcome = run(tmp_path, source, world=2, env=env, imports=TRANSFORMERS)
    assert outcome.lines(outcome.cause) == outcome.marked(), outcome.log
    evidence = "\n".join(outcome.cause.evidence)
    assert re.search(r"Rank 0, evaluation at step 2: .*evaluat.* \(transformers/trainer.py:\d+\)", evidence), evidence
    assert re.search(r"Rank 1, training at step 2: ", evidence), evidence
