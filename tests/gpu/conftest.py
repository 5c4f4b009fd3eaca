import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest

from gpu.nodes import Job


@pytest.fixture
def launch(request, tmp_path):
    """Starts jobs, and ends them with the test. If TEST_RECORDINGS names a folder, what they left is copied there."""
    name = re.sub(r"\W+", "-", request.node.name.removeprefix("test_").removeprefix("scenario")).strip("-")
    jobs = []

    def start(launcher, arguments, nodes=2, env=None):
        folder = tmp_path / (f"{name}-{len(jobs) + 1}" if jobs else name)
        jobs.append(job := Job(folder, launcher, [str(each) for each in arguments], nodes, env or {}))
        ending.callback(job.close)
        return job

    with contextlib.ExitStack() as ending:
        yield start
    for job in jobs if os.environ.get("TEST_RECORDINGS") else ():
        kept = Path(os.environ["TEST_RECORDINGS"], job.folder.name)
        kept.mkdir(parents=True)
        for node in job.nodes:
            shutil.copy(node.out, kept)
            shutil.copy(node.err, kept)
            if node.run_dir.exists():
                shutil.copytree(node.run_dir, kept / node.run_dir.name)
