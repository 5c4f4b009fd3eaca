"""The manual's commands are ones that rankcall takes, and the README's output is what it prints."""

import gzip
import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from rankcall.cli.commands import COMMANDS
from rankcall.cli.main import main
from rankcall.config.resolve.options import read_options

from support import ROOT

README = (ROOT / "README.md").read_text()
SAMPLE_LOG = ROOT / "tests" / "data" / "logs" / "composed" / "port-taken.log"


def commands():
    """Each `rankcall` command in a shell block."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", " ")
        for command in re.findall(r"\brankcall (.+)", blocks):
            if any(f"{command} ".startswith(f"{name} ") for name in COMMANDS):
                yield pytest.param(shlex.split(command, comments=True), id=f"{page.stem}: {command[:40]}")


@pytest.mark.parametrize("words", list(commands()))
def test_command_is_accepted(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    Path("train.py").touch()
    for config in ("config.yaml", "fsdp.yaml"):
        Path(config).write_text("distributed_type: MULTI_CPU\nnum_processes: 2\n")
    if words[0] == "watch":
        assert read_options(words[1:], {}, "rankcall watch")[1] == words[words.index("--") + 1 :]
    elif words[0] == "explain":
        assert main(with_sample_logs(words, monkeypatch)) == 0, capsys.readouterr().err
    elif words[0] == "config":
        monkeypatch.setattr("builtins.input", lambda *_: "")
        assert main(["config", "default"]) == main(words) == 0, capsys.readouterr().err
    else:
        at = 2 if words[0] == "accelerate" else 1
        monkeypatch.setattr("rankcall.cli.launch._count_devices", lambda python: 8)
        assert main([*words[:at], "--dry_run", *words[at:]]) == 0


def with_sample_logs(words, monkeypatch):
    monkeypatch.setattr("sys.stdin", SAMPLE_LOG.open())
    words = [word.replace("~", ".") for word in words]
    for name in (word for word in words if re.search(r"\.(out|log|gz)$|/", word)):
        path = Path(name, "node.log") if "/" in name else Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(SAMPLE_LOG.read_bytes()) if path.suffix == ".gz" else SAMPLE_LOG.read_bytes())
    return words


def test_readme_shows_real_output(bench):
    command, shown = re.search(r"(?s)```console\n\$ rankcall (.*?)\n(.*?)```", README).groups()
    shutil.copytree(ROOT / "examples", bench.folder / "examples")
    run = bench.start(command)
    run.fails("collective-mismatch")
    assert run.stderr.endswith(shown.replace("node0", socket.gethostname()))
