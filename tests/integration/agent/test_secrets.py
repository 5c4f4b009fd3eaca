"""A secret that only one node knows reaches neither another node nor a file."""

import subprocess

from support.written import contents

ECHOES = """
    import subprocess
    if RANK == 0:
        hold()
    os.environ["SERVICE_PASSWORD"] = pathlib.Path("vault").read_text()
    try:
        subprocess.run(["false", "--password", "planted" + "InCommand"], check=True)
    except Exception as error:
        raise RuntimeError(f"echo {sys.argv[2]} {os.environ['SERVICE_PASSWORD']} {os.environ['HFTOKEN']}") from error
"""


def test_secrets_of_one_node_are_redacted_before_they_leave_it(bench):
    bench.script(ECHOES)
    (bench.folder / "vault").write_text("plantedByScript")
    main = bench.node(0, script="job.py --hfToken another-one --input_key answer")
    worker = bench.node(
        1, script="job.py --hfToken plantedInArgument --input_key answer", env={"HFTOKEN": "plantedInEnv"}
    )
    assert "echo <redacted> <redacted> <redacted>" in main.fails("rank-crashed")["summary"]
    worker.fails("rank-crashed")
    page = bench.folder / "page.html"
    subprocess.run(["rankcall", "explain", main.run_dir, "--html", page], check=True, capture_output=True)
    assert b"echo <redacted>" in contents(*main.run_dir.rglob("*.gz")), "the recording is searched too"
    written = contents(main.err, page, main.run_dir, worker.run_dir)
    planted = [b"plantedByScript", b"plantedInArgument", b"plantedInEnv", b"plantedInCommand"]
    assert [secret for secret in planted if secret in written] == []
