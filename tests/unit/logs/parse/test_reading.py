"""However a log was saved, labelled or pasted, it gets the verdict of the clean one."""

import gzip
import random
import re
import textwrap
import tracemalloc

import pytest

from rankcall.logs.parse import reader
from rankcall.model.finding import Refusal

from support.log_messages import STEPS, labelled, torchrun_fails, traceback
from support.logs import EXPECTED, HERE, explain, explain_text, verdict

SAMPLES = [HERE / "composed" / row["file"] for row in EXPECTED]
CRASH = traceback("KeyError: 'labels'", 2) + torchrun_fails(2, 1)
NOISE = "epoch 3 step 120 loss 1.204 lr 0.0001 tokens/s 51234 memory 61.2 GiB\n"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def terminal(width, trim=str):
    return each_line(lambda line: "\n".join(trim(line[at : at + width]) for at in range(0, len(line), width)))


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: f"café\n{text}".encode("cp1252", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "unfinished gzip": lambda text: gzip.compress(text.encode())[:-8],
    "colour": each_line(lambda line: "\x1b[31m" + line.replace("Error", "\x1b[1;35mError\x1b[0m") + "\x1b[0m"),
    "holes": lambda text: "\0" * 5000 + text,
    "timestamps": each_line(lambda line: line if "==>" in line else f"2025-03-11T10:00:00.123456789Z {line}"),
    "in an issue": lambda text: f"It fails, see:\n\n```text\n{text}```\n\nThanks!\n",
    "quoted": each_line(lambda line: f"> {line}"),
    "indented": each_line(lambda line: f"    {line}"),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "80 columns": terminal(80),
    "97 columns, trimmed": terminal(97, str.rstrip),
    "133 columns": terminal(133),
    "mail": each_line(lambda line: "\n".join(textwrap.wrap(line, 76))),
    "words kept whole": each_line(lambda line: "\n".join(textwrap.wrap(line, 100, break_long_words=False))),
    "cut at 250": each_line(lambda line: line[:250]),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_does_not_change_the_verdict(tmp_path, form):
    changed = {path.name: verdict(explain_text(tmp_path, FORMS[form](path.read_text("utf-8")))) for path in SAMPLES}
    assert changed == {path.name: verdict(explain(path)) for path in SAMPLES}


@pytest.mark.parametrize(
    "prefix",
    [
        " 3: ",
        "gpu-b: ",
        "198.51.100.12: ",
        "[pod/job-1/main] ",
        "[default2]:",
        "[1,2]<stderr>:",
        "trainer-1  | ",
        "(Worker pid=77, ip=198.51.100.12) ",
        "2025-03-11T10:00:00.1Z stderr F ",
        "stderr: ",
        "[gpu1:2]",
        "10:00:07 job.42 [stderr] ",
    ],
)
def test_prefix_is_taken_off(tmp_path, prefix):
    cause = explain_text(tmp_path, labelled(prefix, CRASH)).findings[0]
    assert (list(cause.ranks), cause.locations[0].line) == ([2], 88)


def test_traceback_glued_to_a_redrawn_bar_is_found(tmp_path):
    bar = "".join(f"\r {done}%|█  | {done}/100 [00:0{done}<01:00,  1.00it/s]" for done in range(9))
    assert "KeyError" in explain_text(tmp_path, labelled("0: ", "start") + "0: " + bar + CRASH).findings[0].summary


def test_interleaved_ranks_keep_their_own_tracebacks(tmp_path):
    rng = random.Random(7)
    for _ in range(20):
        queues = [traceback("KeyError: 'labels'", rank, line=10 + rank).splitlines(True) for rank in range(4)]
        log = "".join(rng.choice([queue for queue in queues if queue]).pop(0) for _ in range(16))
        cause = explain_text(tmp_path, log).findings[0]
        assert [place.line - place.rank for place in cause.locations] == [10] * len(cause.ranks) != []


def test_rich_traceback_is_read(tmp_path):
    log = (
        "╭───── Traceback (most recent call last) ─────╮\n│ /home/user/train.py:88 in <module>          │\n"
        "│ ❱ 88 │ batch['labels']                       │\n╰─────────────────────────────────────────────╯\n"
        "KeyError: 'labels'\n"
    )
    assert explain_text(tmp_path, log + torchrun_fails(1, 1)).findings[0].locations[0].line == 88


def test_fatal_signal_gets_the_line_of_the_thread_that_crashed(tmp_path):
    def thread(heading, line):
        return f'{heading} 0x00007f (most recent call first):\n  File "/home/user/train.py", line {line} in step\n\n'

    threads = thread("Thread", 10) + thread("Current thread", 20) + thread("Thread", 30)
    cause = explain_text(tmp_path, f"Fatal Python error: Segmentation fault\n\n{threads}{torchrun_fails(1, -11)}")
    assert [(place.rank, place.line) for place in cause.findings[0].locations] == [(1, 20)]


def test_recorded_traceback_in_the_summary_belongs_to_its_rank(tmp_path):
    recorded = traceback("KeyError: 'labels'").replace("\n", "\n  ")
    summary = re.sub(r"To enable traceback.*", lambda _: recorded, torchrun_fails(1, 1, first=4))
    cause = explain_text(tmp_path, summary).findings[0]
    assert (list(cause.ranks), cause.locations[0].line, "KeyError" in cause.summary) == ([5], 88, True)


def test_chained_and_loader_exceptions_give_the_innermost_line(tmp_path):
    caught = (
        traceback("OSError: first", line=5)
        + "\nDuring handling of the above exception, another exception occurred:\n\n"
    )
    outer = traceback("KeyError: Caught KeyError in DataLoader worker process 0.", line=6)
    log = labelled("[rank1]: ", f"{caught}{outer}Original {traceback('KeyError: 7', line=7)}")
    cause = explain_text(tmp_path, log).findings[0]
    assert (cause.summary, cause.locations[0].line) == ("rank 1 raised KeyError: 7", 7)
    assert "Caused by OSError: first\n(at /home/user/train.py:5)" in cause.evidence


def test_torchruns_log_folder_gives_each_file_its_rank(tmp_path):
    for rank, text in enumerate([STEPS, traceback("KeyError: 'labels'")]):
        (folder := tmp_path / "none_abc" / "attempt_0" / str(rank)).mkdir(parents=True)
        (folder / "stderr.log").write_text(text)
    assert verdict(explain(tmp_path)) == ("rank-crashed", [1])


def test_folders_source_code_and_weights_are_passed_over(tmp_path):
    (tmp_path / "job.out").write_text(STEPS)
    (tmp_path / "test_errors.py").write_text(CRASH)
    (tmp_path / "weights").write_bytes(random.Random(1).randbytes(100_000))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert explain(tmp_path).findings == []


@pytest.mark.parametrize(("content", "reason"), [(b"", "no log text"), (random.Random(1).randbytes(9000), "not text")])
def test_file_without_text_is_refused(tmp_path, content, reason):
    with pytest.raises(Refusal, match=reason):
        explain_text(tmp_path, content)


@pytest.mark.parametrize("shift", [0, 40, 200, 600])
def test_cause_in_the_middle_of_a_long_log_is_found_wherever_blocks_end(tmp_path, shift):
    before = NOISE * ((3 * reader.BLOCK - shift) // len(NOISE))
    after = "waiting for the other nodes\n" * (4 * reader.BLOCK // 28)
    cause = explain_text(tmp_path, before + CRASH + after).findings[0]
    assert (list(cause.ranks), cause.locations[0].line) == ([2], 88)


def test_line_numbers_hold_across_skipped_blocks(tmp_path):
    log = NOISE * 30_000 + "srun: error: Node failure on gpu-b\n" + "waiting\n" * 200_000
    assert "node0.log:30001: " in explain_text(tmp_path, log).findings[0].evidence[0]


def test_flood_is_cut_with_a_note_and_the_end_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "FLOOD", 100_000)
    report = explain_text(tmp_path, (traceback("OSError: bad image") + STEPS) * 6000 + CRASH)
    assert verdict(report) == ("rank-crashed", [2])
    assert "floods the log" in report.findings[-1].evidence[0]


def test_flood_of_caught_errors_does_not_hide_the_one_that_was_not(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "FLOOD", 100_000)
    caught = traceback("OSError: bad image").replace("<module>", "load")
    log = (STEPS + caught) * 5000 + traceback("KeyError: 'labels'", 2) + "waiting\n" * 150_000 + torchrun_fails(2, 1)
    assert "KeyError" in explain_text(tmp_path, log).findings[0].summary


def test_line_without_end_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "job.log").write_text("x" * 40_000_000 + "\n" + CRASH)
    explain(SAMPLES[0])  # Loads the modules.
    tracemalloc.start()
    try:
        assert verdict(explain(path)) == ("rank-crashed", [2])
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_mangled_logs_never_end_in_a_traceback(tmp_path):
    rng = random.Random(7)
    lines = [line for path in [*SAMPLES, *HERE.glob("torchrun/*/*")] for line in path.read_text("utf-8").splitlines()]
    manglers = [
        lambda line: line,
        lambda line: line[: rng.randrange(len(line) + 1)],
        lambda line: line[rng.randrange(len(line) + 1) :],
        lambda line: re.sub(r"\d+", lambda _: rng.choice(["0", "1", "999999", "9" * 12, "-1", "²", "٣"]), line),
    ]
    for _ in range(150):
        start = rng.randrange(len(lines))
        chosen = lines[start : start + 40] + rng.sample(lines, 20)
        report = explain_text(tmp_path, "\n".join(rng.choices(manglers, [5, 1, 1, 2])[0](line) for line in chosen))
        assert all(finding.summary for finding in report.findings)
