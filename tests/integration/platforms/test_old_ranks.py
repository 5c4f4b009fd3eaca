"""Ranks on Python 3.8, with an old torch and an old Accelerate, in an environment without rankcall."""

import json

import pytest

from integration.platforms import stories

pytestmark = pytest.mark.slow

WITH_ACCELERATE = """
import importlib.util, json, torch
from accelerate import Accelerator
assert importlib.util.find_spec("rankcall") is None
accelerator = Accelerator()
torch.manual_seed(0)
inputs = torch.randn(400, 4)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs @ torch.arange(4.0)), batch_size=4)
model = torch.nn.Linear(4, 1)
model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), data)
for x, y in data:
    accelerator.backward((model(x).squeeze(1) - y).square().mean())
    optimizer.step()
    optimizer.zero_grad()
weights = accelerator.unwrap_model(model).weight[0].tolist()
pathlib.Path(f"result-{RANK}").write_text(json.dumps([accelerator.num_processes, weights]))
"""


@pytest.fixture
def start(bench, old_python):
    (bench.folder / "cpu.yaml").write_text("distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\n")
    return lambda command, rest="": bench.start(f"{command} --config_file cpu.yaml --python {old_python} {rest}")


def test_old_accelerate_trains_its_ranks_together(bench, start):
    bench.script(WITH_ACCELERATE)
    start("accelerate launch", "job.py").succeeds()
    first, second = (json.loads(path.read_text()) for path in bench.folder.glob("result-*"))
    assert first == second == [2, pytest.approx([0, 1, 2, 3], abs=0.05)]


def test_stall_and_crash_have_their_lines_without_a_recorder(bench, start):
    no_recorder = 'assert not hasattr(torch._C._distributed_c10d, "_dump_fr_trace")\n'
    bench.script(stories.TRAINS + no_recorder + stories.STALLS + stories.CRASHES)
    run = start("launch", "--notice_after 1 job.py")
    stories.see_stall_out(bench, run)
    stories.see_crash_named(bench, run)
    assert "The probe met an error" not in run.stderr


def test_hang_without_a_recorder_ends_at_the_hang_timeout_with_both_lines(bench, start):
    bench.script(stories.TRAINS + stories.HANGS)
    run = start("launch", "--notice_after 1 --hang_timeout 10 job.py")
    assert run.wait() == 1, run.stderr
    assert stories.lines(run.cause) == {(0, bench.line_of("dist.broadcast")), (1, bench.line_of("dist.barrier"))}


def test_rankcall_test_passes(start):
    start("test").succeeds()
