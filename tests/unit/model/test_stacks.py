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


def test_start_of_a_spawned_process_is_no_line_of_the_users():
    spawn = Frame("/usr/lib/python3.11/multiprocessing/spawn.py", 122, "spawn_main")
    assert user_frame([Frame(BARRIER, 1), spawn, Frame("<string>", 1, "<module>")]) is None


def test_only_installed_paths_are_shortened():
    assert (short_path(TRAINER), short_path(SCRIPT)) == ("transformers/trainer.py", SCRIPT)
