"""Process groups, worker processes and trackers."""

import os

import pytest

from rankcall.diagnose.remedies import Remedy

from support.remedies.case import Case, edit, variables

# The tracker's server is a socket of the rank's own, which accepts nothing.
WANDB = """
    import socket
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
    import wandb
    if RANK == 0:
        wandb.init(settings=wandb.Settings(init_timeout=3, x_disable_stats=True, x_disable_meta=True)).finish()
    train()
"""
ONLINE = {"WANDB_MODE": "online", "WANDB_ERROR_REPORTING": "false", "HOME": "{folder}", "no_proxy": "127.0.0.1"}

ADD_THE_GUARD = {'`if __name__ == "__main__":`': edit("main()  #", 'if __name__ == "__main__":\n    main()  #')}

CASES = [
    Case(
        Remedy.NO_GROUP,
        "train()",
        {"Call `init_process_group` before that line": edit("train()", 'dist.init_process_group("gloo")\ntrain()')},
        joined=False,
    ),
    Case(
        Remedy.GROUP_TWICE,
        'dist.init_process_group("gloo")\ntrain()',
        {"`if not dist.is_initialized()`": edit("dist.init", "if not dist.is_initialized():\n    dist.init")},
    ),
    Case(
        Remedy.TIDY_EXIT,
        """
        class SlowToFree:
            def __del__(self, mark=os.mkdir, sleep=time.sleep, name=f"exiting-{RANK}-{os.getppid()}"):
                mark(name)
                sleep(2)

        train()
        sys.held = SlowToFree()
        # Rank 0's call is still under way as its Python shuts down.
        deadline = time.monotonic() + 5
        while RANK and not os.path.exists(f"exiting-0-{os.getppid()}") and time.monotonic() < deadline:
            time.sleep(0.02)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None)  # The end.
        """,
        {
            "`dist.barrier()` and `dist.destroy_process_group()`": edit(
                "  # The end.", "\ndist.barrier()\ndist.destroy_process_group()"
            )
        },
        start="torchrun",
    ),
    Case(
        Remedy.CHILD_DIED,
        """
        class Decoded(list):
            def __getitem__(self, index):
                if os.getpid() != opener:
                    os._exit(1)  # As a native decoder may, whose handle belongs to another process.
                return super().__getitem__(index)

        opener = os.getpid()
        train(batches=torch.utils.data.DataLoader(Decoded(BATCHES[0]), 2, num_workers=1))
        """,
        {"`num_workers=0`": edit("num_workers=1", "num_workers=0")},
    ),
    Case(
        Remedy.CHILD_DIED,
        """
        def leave(worker):
            os._exit(1)

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
            train(batches=torch.utils.data.DataLoader(BATCHES[0], 2, worker_init_fn=leave, **workers))
        """,
        {"`num_workers=0`": edit("**workers", "num_workers=0")},
        name="spawned-behind-a-guard",
        joined=False,
        start="rankcall",
    ),
    Case(
        Remedy.MAIN_GUARD,
        """
        def main():
            batches = iter(torch.utils.data.DataLoader(BATCHES[0], 2, num_workers=1, multiprocessing_context="spawn"))
            dist.init_process_group("gloo")
            train(batches=batches)

        main()  # At the top level.
        """,
        ADD_THE_GUARD,
        joined=False,
        start="torchrun",
    ),
    Case(
        Remedy.MAIN_GUARD,
        """
        def main():
            loader = torch.utils.data.DataLoader(BATCHES[0], 2, num_workers=1, multiprocessing_context="forkserver")
            batches = list(loader)
            dist.init_process_group("gloo")
            train(batches=batches)

        main()  # At the top level.
        """,
        ADD_THE_GUARD,
        name="worker-dies",
        says="no main guard",
        joined=False,
        start="rankcall",
    ),
    Case(
        Remedy.MAIN_GUARD,
        """
        def main():
            # On the ranks' own store a worker would hang or crash, by chance. On one of its own it always waits.
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", world_size=2, rank=RANK)
            if RANK == 0:
                list(torch.utils.data.DataLoader(BATCHES[0], 2, num_workers=1, multiprocessing_context="spawn"))
            train()

        main()  # At the top level.
        """,
        ADD_THE_GUARD,
        name="worker-waits",
        code="rank-stuck",
        says="no main guard",
        joined=False,
        start="rankcall",
        policy={"hang_timeout": 15},
    ),
    Case(
        Remedy.PICKLABLE,
        """
        def collate(samples):
            return torch.stack(samples)

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            workers = dict(num_workers=1, multiprocessing_context="spawn")
            loader = torch.utils.data.DataLoader(BATCHES[0], 2, collate_fn=lambda rows: torch.stack(rows), **workers)
            train(batches=loader)
        """,
        {
            "at the top of a module": edit("lambda rows: torch.stack(rows)", "collate"),
            "`num_workers=0`": edit("**workers", "num_workers=0"),
        },
        joined=False,
    ),
    Case(
        Remedy.MORE_THREADS,
        """
        import resource
        limit, readers, done = 40, 64, threading.Event()
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
        with ordinary_user():
            for _ in range(readers):
                threading.Thread(target=done.wait, daemon=True).start()
        train()
        """,
        {"fewer workers and threads": edit("40, 64", "40, 4"), "raise the limit": edit("40, 64", "400, 64")},
        marks=[pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be a user with no other process")],
    ),
    Case(
        Remedy.TRACKER_LOGIN,
        WANDB,
        {"WANDB_MODE=offline": variables(WANDB_MODE="offline")},
        before=[variables(**ONLINE, WANDB_API_KEY="")],
    ),
    Case(
        Remedy.TRACKER_DOWN,
        WANDB,
        {"WANDB_MODE=offline": variables(WANDB_MODE="offline")},
        before=[variables(**ONLINE, WANDB_API_KEY="0" * 40)],
    ),
]
