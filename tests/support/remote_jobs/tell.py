"""Records how this rank was started. With `wait` it then sleeps; with `raise`, the last rank fails."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

rank, last = os.environ["RANK"], int(os.environ["WORLD_SIZE"]) - 1


def save_and_leave(number, frame):
    Path(f"signal-{rank}").write_text(signal.Signals(number).name)
    sys.exit(1)


for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, save_and_leave)
told = {"host": socket.gethostname(), "argv": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ)}
Path(f"draft-{rank}").write_text(json.dumps(told))
Path(f"draft-{rank}").rename(f"rank-{rank}.json")
sys.stdout.write(f"hello from rank {rank}\n")
if "raise" in sys.argv and int(rank) == last:
    raise ValueError("the batch is empty")
if "wait" in sys.argv or "raise" in sys.argv:
    time.sleep(300)
