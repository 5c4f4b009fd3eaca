from rankcall.agent.journal import Journal
from rankcall.diagnose.host import checklist, env_typos
from rankcall.record.folder import RunFolder


def typos(**names_by_host):
    results = {node: env_typos.misspelt(names) for node, names in enumerate(names_by_host.values())}
    return checklist.findings({"variables": results}, list(names_by_host))


def test_warning_shown_during_the_roll_call_is_not_shown_again_by_preflight(tmp_path, capfd):
    journal = Journal(RunFolder(tmp_path, "b"), {})
    for _ in range(2):
        journal.note(typos(b=["NCC_DEBUG"]))
    journal.note(typos(a=["NCC_DEBUG", "NCCL_DEBG"], b=["NCC_DEBUG"]))
    journal.close()
    screen = capfd.readouterr().err
    assert (screen.count("NCC_DEBUG"), screen.count("NCCL_DEBG")) == (1, 1)
    assert [finding.nodes for finding in journal.notices if "NCC_DEBUG" in finding.summary] == [["a", "b"]]
