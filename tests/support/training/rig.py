"""Runs one job of this folder on real ranks under the real probe, and gives its samples to the real judge."""

import ast
import itertools
import textwrap
from pathlib import Path

from rankcall.coordinator.training import TrainingJudge
from rankcall.model.plan import Member, Plan

from support.hangs import rig

FOLDER = Path(__file__).parent
FIND_KIT = f"import sys; sys.path.insert(0, {str(FOLDER)!r})\n"


def jobs(module):
    """Each job as a script of its own: the checks look at the code around a step, and must not see the other jobs."""
    text = (FOLDER / f"{module}.py").read_text()
    lines = text.splitlines(keepends=True)
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    header = "".join(lines[: functions[0].lineno - 1])
    return {
        each.name: f"{header}{''.join(lines[each.lineno - 1 : each.end_lineno])}\n\n{each.name}()\n"
        for each in functions
    }


def run(folder, source, world=2, env=(), **options):
    env = dict(env) | {"ACCELERATE_USE_CPU": "true", "LOCAL_WORLD_SIZE": str(world), "HF_HUB_OFFLINE": "1"}
    env |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}  # Or Lightning would start ranks of its own.
    outcome = rig.run(folder, FIND_KIT + textwrap.dedent(source), world, env=env, **options)
    assert outcome.succeeded, outcome.log
    return outcome


def findings(outcome, until_step=None):
    """What is found by the end of the job or, as if the job were still running, by a step."""
    world = len(outcome.pids)
    judge = TrainingJudge(Plan(run_id="test", members=[Member("here", 0, world)], main_port=0))
    if until_step is None:
        judge.heard(0, outcome.samples, 0)
        return judge.finish(completed=True)
    for rank in range(world):
        own = (sample for sample in outcome.samples if sample.rank == rank)
        judge.heard(0, itertools.takewhile(lambda sample: getattr(sample, "step", 0) <= until_step, own), 0)
    return judge.findings(now=60)
