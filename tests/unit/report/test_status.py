from rankcall.diagnose.job.status import rows
from rankcall.model.calls import Frame
from rankcall.model.failures import Ending
from rankcall.model.ranks import Absence, JobSnapshot, RankView
from rankcall.report import status

from support.hangs.snapshots import rank


def table(snapshot):
    return status.table(rows(snapshot))


def cells(text):
    return [[cell.strip() for cell in row.split("  ") if cell.strip()] for row in text.splitlines()]


def test_equal_ranks_are_folded_and_the_trainers_phase_is_shown():
    views = [rank(number, 20, "barrier", still=12, phase="training", step=1200) for number in range(1, 16)]
    views.insert(0, rank(0, 20, at=20, activity="working", still=0, phase="evaluation", step=1200))
    views.append(RankView(rank=16, host="node2", ending=Ending(0)))
    assert cells(table(JobSnapshot(world=20, ranks=views, absent=[Absence("node3", [17, 18, 19], closed=False)])))[
        1:
    ] == [
        ["0", "node0", "working", "evaluation, step 1,200", "train.py:20", "line 20"],
        ["1-15", "2 nodes", "waiting in barrier", "12 s", "training, step 1,200", "train.py:10", "line 10"],
        ["16", "node2", "finished"],
        ["17-19", "node3", "out of reach: its link is silent"],
    ]


def test_thousands_of_ranks_at_many_lines_fit_a_screen_and_the_odd_one_is_shown():
    views = [rank(number, 4000, at=number % 50) for number in range(3999)] + [rank(3999, 4000, activity="stopped")]
    text = table(JobSnapshot(world=4000, ranks=views))
    assert text.count("\n") <= 22 and "stopped" in text and "more ranks" in text


def test_a_source_line_cannot_drive_the_terminal():
    view = RankView(rank=0, host="a", stack=[Frame("train.py", 1, text="print('\x1b[2J')")])
    assert "\x1b" not in table(JobSnapshot(world=1, ranks=[view]))


def test_a_rank_at_a_debuggers_prompt_is_told_from_one_that_a_debugger_only_runs():
    script, debugger = Frame("train.py", 1), Frame("/usr/lib/python3.11/bdb.py", 90)
    stacks = [[debugger, script], [script, debugger]]
    views = [RankView(rank=number, host="a", activity="idle", stack=stack) for number, stack in enumerate(stacks)]
    assert [row[2] for row in cells(table(JobSnapshot(world=2, ranks=views)))[1:]] == ["in a debugger", "idle"]
