"""rankcall's own settings."""

import shlex

import pytest

from rankcall.cli.main import main
from rankcall.model.codes import Code
from rankcall.remote.command import move_secrets_to_variables

from support.asking import ask, ranks, refusal

HOOK = "https://chat.invalid/T0/hunter2"


def test_flags_and_variables_set_the_same_options():
    by_flags = ask(f"torchrun --stop_on rank-slow --notify {HOOK} --metrics-file m.prom --keep_dumps s.py").options
    names = {"STOP_ON": "rank-slow", "NOTIFY": HOOK, "METRICS_FILE": "m.prom", "KEEP_DUMPS": "1"}
    assert by_flags == ask("torchrun s.py", **{f"RANKCALL_{name}": value for name, value in names.items()}).options
    assert (by_flags.policy.stop_on, by_flags.notify) == ({Code.RANK_SLOW}, (HOOK,))
    assert (by_flags.metrics_file, by_flags.keep_dumps) == ("m.prom", True)


def test_a_comma_separates_urls_only_before_a_scheme():
    options = ask("torchrun --notify 'http://a/?to=b,c,https://d http://e,' --notify http://f s.py").options
    assert options.notify == ("http://a/?to=b,c", "https://d", "http://e", "http://f")


def test_a_code_cannot_be_both_ignored_and_fatal():
    assert "both name rank-slow" in refusal("torchrun --ignore rank-slow --stop_on rank-slow,rank-busy s.py")


def test_a_url_without_its_scheme_is_refused_and_not_quoted():
    said = refusal("torchrun --notify chat.invalid/hunter2 s.py")
    assert "--notify is not a list of URLs" in said and "hunter2" not in said


@pytest.mark.parametrize("shape", ["--hosts a,b", "--nnodes 1:2", "--nproc_per_node 2"])
def test_a_dry_run_shows_no_url(shape, monkeypatch, capsys):
    monkeypatch.setenv("RANKCALL_NOTIFY", HOOK)
    assert main(shlex.split(f"launch --dry_run --cpu {shape} --on_finding 'curl {HOOK}' s.py")) == 0
    shown = capsys.readouterr().out
    assert "RANKCALL_NOTIFY" in shown and "hunter2" not in shown


def test_urls_reach_other_nodes_as_variables_and_never_reach_a_rank():
    command = f"launch --notify {HOOK} --cpu --hosts a,b --on-finding='curl {HOOK}' s.py --notify me"
    request = ask(command)
    arguments, variables = move_secrets_to_variables(request, shlex.split(command))
    assert arguments == shlex.split("launch --cpu --hosts a,b s.py --notify me")
    assert ask(shlex.join(arguments), **variables).options == request.options
    assert "RANKCALL_NOTIFY" not in ranks(request, variables)[0][1]
