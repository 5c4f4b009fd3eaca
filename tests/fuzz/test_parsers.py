"""The fuzzer's targets without the fuzzer: on their seeds, and on each input that once broke a parser."""

import pytest

from rankcall.config.schedulers import slurm
from rankcall.config.values import BadValue

from fuzz.targets import TARGETS

FRAME = b'Stack (most recent call first):\n  File "%s", line %s in f\n'
FSDP = b'distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_transformer_layer_cls_to_wrap: "%s"\n'
FOUND = {
    "deeply nested line": ("probe-lines", b'{"x":' + b"[" * 50_000),
    "endless line number": ("stack-dump", FRAME % (b"t.py", b"9" * 4400)),
    "backslash in a file name": ("stack-dump", FRAME % (rb"data\Uffffffff.py", b"1")),
    "endless YAML version": ("config", b"%YAML " + b"9" * 4400 + b".1\n---\n"),
    "escape beyond Unicode": ("config", FSDP % rb"\Uffffffff"),
    "escaped NUL": ("config", FSDP % rb"data\0"),
    "escaped half of a character": ("config", FSDP % rb"\ud800"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_read_or_clearly_refused(name):
    seeds = TARGETS[name].seeds()
    assert seeds
    for seed in seeds[:12]:
        TARGETS[name].feed(seed)
        TARGETS[name].feed(seed[: len(seed) // 2])


@pytest.mark.parametrize(("name", "data"), FOUND.values(), ids=FOUND)
def test_odd_input_is_read_or_clearly_refused(name, data):
    TARGETS[name].feed(data)


def test_short_node_list_cannot_fill_the_memory_with_long_names():
    assert len(slurm.expand("n" * 250 + "[1-999]")[-1]) == 253
    with pytest.raises(BadValue) as refusal:
        slurm.expand("n" * 250 + "[1-1000]")
    assert "253 characters" in refusal.value.problem
