import pytest

from rankcall.model.calls import Frame
from rankcall.model.stacks import short_path, user_frame

SITE = "/venv/lib/python3.11/site-packages"
BARRIER = f"{SITE}/torch/distributed/distributed_c10d.py"
TRAINER = f"{SITE}/transformers/trainer.py"
SCRIPT = "/home/me/train.py"

# Each stack has its innermost file first, and a star before the one that is the user's.
STACKS = {
    "a script": [BARRIER, TRAINER, f"*{SCRIPT}"],
    "code made by exec": [BARRIER, "<string>", f"*{SCRIPT}"],
    "python -c": [BARRIER, "*<string>"],
    "Transformers from a checkout": ["/src/transformers/src/transformers/trainer.py", f"*{SCRIPT}"],
    "an example in that checkout": [TRAINER, "*/src/transformers/examples/pytorch/run_glue.py"],
    "torch from a checkout": ["/opt/pytorch/torch/fx/graph_module.py", f"*{SCRIPT}"],
    "DeepSpeed from a checkout": ["/opt/DeepSpeed/deepspeed/runtime/engine.py", f"*{SCRIPT}"],
    "a project in a folder named after a library": ["*/home/me/deepspeed/model.py", "/home/me/deepspeed/train.py"],
    "a kernel that torch.compile wrote": ["/tmp/torchinductor_me/ab/cabc.py", f"*{SCRIPT}"],
    "an installed tool": [
        BARRIER,
        TRAINER,
        f"*{SITE}/axolotl/utils/callbacks.py",
        TRAINER,
        f"{SITE}/fire/core.py",
        f"{SITE}/axolotl/cli/train.py",
        "<frozen runpy>",
    ],
    "a tool's console script": [TRAINER, f"*{SITE}/llamafactory/train/sft.py", "/venv/bin/llamafactory-cli"],
    "a tool that Ray runs": [
        TRAINER,
        f"*{SITE}/verl/workers/fsdp.py",
        f"{SITE}/ray/_private/workers/default_worker.py",
    ],
    "the user's plugin under a tool": [BARRIER, "*/home/me/plugin.py", TRAINER, f"{SITE}/axolotl/cli/train.py"],
}


@pytest.mark.parametrize("name", STACKS)
def test_users_line_is_found(name):
    stack = [Frame(file.removeprefix("*"), line) for line, file in enumerate(STACKS[name])]
    assert user_frame(stack).line == next(line for line, file in enumerate(STACKS[name]) if file[0] == "*")


RUNS_CALLBACKS = f"{SITE}/transformers/trainer_callback.py:call_event"
CALLBACKS = {
    "installed, under a tool": [BARRIER, f"*{SITE}/meter/hook.py", RUNS_CALLBACKS, f"{SITE}/axolotl/train.py"],
    "installed, under a script": [f"{SITE}/numpy/lib.py", f"*{SITE}/meter/hook.py", RUNS_CALLBACKS, SCRIPT],
    "one that calls the user's code": ["*/home/me/metric.py", f"{SITE}/meter/hook.py", RUNS_CALLBACKS, SCRIPT],
    "the Trainer's own": [f"{SITE}/wandb/run.py", f"{SITE}/transformers/integrations.py", RUNS_CALLBACKS, f"*{SCRIPT}"],
    "behind Lightning's rank_zero_only": [
        f"*{SITE}/meter/hook.py",
        f"{SITE}/lightning_utilities/core/rank_zero.py",
        f"{SITE}/pytorch_lightning/trainer/call.py:_call_callback_hooks",
        SCRIPT,
    ],
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_callback_that_was_added_to_a_trainer_counts_as_the_users_code(name):
    places = [place.removeprefix("*").partition(":") for place in CALLBACKS[name]]
    stack = [Frame(file, line, function) for line, (file, _, function) in enumerate(places)]
    assert CALLBACKS[name][user_frame(stack).line].startswith("*")


def test_start_of_a_spawned_process_is_no_line_of_the_users():
    spawn = Frame("/usr/lib/python3.11/multiprocessing/spawn.py", 122, "spawn_main")
    assert user_frame([Frame(BARRIER, 1), spawn, Frame("<string>", 1, "<module>")]) is None


def test_only_installed_paths_are_shortened():
    assert (short_path(TRAINER), short_path(SCRIPT)) == ("transformers/trainer.py", SCRIPT)
