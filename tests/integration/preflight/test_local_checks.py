import asyncio
import sys

from rankcall.collect.host import software
from rankcall.diagnose.host.checklist import findings
from rankcall.diagnose.host.consistency import Comparison
from rankcall.model.plan import Member, Plan
from rankcall.model.request import Options, Policy, Program, Request, Shape
from rankcall.model.setting import Setting
from rankcall.preflight.local_checks import Survey


def traits_of(node):
    plan = Plan(run_id="run", members=[Member("a", 0, 1), Member("b", 1, 1)], main_port=1, policy=Policy())
    program, python = Program("script", __file__), Setting(sys.executable)
    request = Request(dialect="launch", shape=Shape(), options=Options(), program=program, python=python, device="cpu")
    survey = Survey(plan, node, request, {"NCCL_ALGO": "Tree", "GLOO_SOCKET_IFNAME": "lo"})
    asyncio.run(survey.take())
    return survey.traits


def test_node_that_cannot_read_its_script_in_time_is_not_said_to_have_other_settings(monkeypatch):
    def stuck_mount(program):
        raise TimeoutError

    usual = traits_of(0)
    monkeypatch.setattr(software, "program_digest", stuck_mount)
    results = Comparison({0: usual, 1: traits_of(1)}, "ab", {}).results()
    assert findings(results, "ab") == [] and not results["program"][1].checked
