"""Files that are missing, damaged, shared or not what the job expects."""

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, shell, variables, write

# The first time, the writer is so slow that the reader is sure to come first.
PAUSE = """
    class Pause:
        def __reduce__(self):
            first = not os.path.exists("paused")
            open("paused", "w").close()
            time.sleep(300 if first else 0.5)
            return int, ()
"""
WRITES_AND_READS = (
    PAUSE
    + """
    if RANK == 0:
        torch.save(Pause(), "best.pt")
    while not os.path.exists("paused"):
        time.sleep(0.02)
    torch.load("best.pt", weights_only=False)
    train()
"""
)
# Rank 0 leaves these files, as an earlier job would have.
SAVED = """
    if RANK == 0 and not os.path.exists("step1.pt"):
        {}
    dist.barrier()
"""
HUB = "cache/models--lab--tiny"

CASES = [
    Case(
        Remedy.WAIT_FOR_THE_WRITER,
        WRITES_AND_READS,
        {"`dist.barrier()`": edit("torch.load", "dist.barrier()\ntorch.load")},
        says="rank 0 had not finished",
    ),
    Case(
        Remedy.DAMAGED_FILE,
        SAVED.format(
            'torch.save(BATCHES, "step1.pt"); open("step2.pt", "wb").write(open("step1.pt", "rb").read()[:900])'
        )
        + '    train(batches=torch.load("step2.pt"))',
        {
            "delete it and fetch it again": shell("rm step2.pt && cp step1.pt step2.pt"),
            "an earlier checkpoint": edit('load("step2', 'load("step1'),
        },
    ),
    Case(
        Remedy.MISSING_FILE,
        'train(rate=float(open("rate.txt").read()))',
        {"Correct the path": edit('"rate', '"settings/rate'), "create the file": write("rate.txt", "0.05")},
        before=[write("settings/rate.txt", "0.05")],
    ),
    Case(
        Remedy.RACE_TO_CREATE,
        'os.makedirs("out")\ntrain()',
        {
            "`exist_ok=True`": edit('"out"', '"out", exist_ok=True'),
            "on one rank followed by `dist.barrier()`": edit(
                'os.makedirs("out")', 'if RANK == 0:\n    os.makedirs("new")\ndist.barrier()'
            ),
        },
    ),
    Case(
        Remedy.ONE_WRITER,
        """
        train()
        os.makedirs("tmp-checkpoint", exist_ok=True)
        open(f"tmp-checkpoint/rank{RANK}", "w").close()
        dist.barrier()
        os.rename("tmp-checkpoint", f"checkpoint-{os.environ['MASTER_PORT']}")
        """,
        {
            "Let one rank do it, between two barriers": edit(
                "os.rename", "if RANK == 0: os.rename", ']}")', ']}")\ndist.barrier()'
            )
        },
    ),
    Case(
        Remedy.FILE_SYSTEM,
        'open(os.environ["HF_HOME"] + "/rate", "rb").read()\ntrain()',
        {"on a local disk": variables(HF_HOME="local")},
        # Reading a process's memory at address 0 gives the EIO of a failed mount.
        before=[shell("mkdir nfs && ln -s /proc/self/mem nfs/rate"), write("local/rate"), variables(HF_HOME="nfs")],
    ),
    Case(
        Remedy.PERMISSION,
        """
        with ordinary_user():
            open(f"shared/log{RANK}", "w").close()
        train()
        """,
        {"Give this user access": shell("chmod 777 shared"), "a folder that the user may write": edit("shared", "own")},
        before=[shell("chmod 755 . && mkdir -m 555 shared && mkdir -m 777 own")],
    ),
    Case(
        Remedy.BAD_JSON,
        'import json\ntrain(batches=torch.tensor(json.load(open("train.json"))))',
        {
            "read line by line": edit('json.load(open("train.json"))', 'list(map(json.loads, open("train.json")))'),
            "Correct the JSON": write("train.json", f"[{[0.5] * 8}, {[0.5] * 8}]"),
        },
        before=[write("train.json", f"{[0.5] * 8}\n" * 2)],
    ),
    Case(
        Remedy.WEIGHTS_ONLY,
        SAVED.format('torch.save(__import__("argparse").Namespace(rate=0.05), "step1.pt")')
        + '    train(rate=torch.load("step1.pt").rate)',
        {
            "`weights_only=False`": edit('load("step1.pt"', 'load("step1.pt", weights_only=False'),
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1": variables(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
        },
    ),
    Case(
        Remedy.CHECKPOINT_DIFFERS,
        SAVED.format('torch.save(nn.Linear(8, 4).state_dict(), "step1.pt")')
        + """
    model = nn.Linear(8, 8)
    model.load_state_dict(torch.load("step1.pt"))
    train(DDP(model))
        """,
        {"the settings that the checkpoint was saved with": edit("Linear(8, 8)", "Linear(8, 4)")},
    ),
    Case(
        Remedy.CHECKPOINT_DIFFERS,
        """
        model = DDP(nn.Linear(8, 8))
        torch.save(model.state_dict(), f"{RANK}.pt")
        model.module.load_state_dict(torch.load(f"{RANK}.pt"))
        train(model)
        """,
        {"save and load `model.module`": edit("model.state_dict", "model.module.state_dict")},
        "saved through DDP",
    ),
    Case(
        Remedy.MODEL_NOT_FOUND,
        """
        from transformers import GPT2LMHeadModel
        gpt().save_pretrained("models/tiny")
        dist.barrier()
        train_gpt(GPT2LMHeadModel.from_pretrained("lab/tiny", cache_dir="cache"))
        """,
        {
            "Check the name or path": edit('"lab/tiny"', '"models/tiny"'),
            "downloaded beforehand": shell(
                f"mkdir -p {HUB}/refs {HUB}/snapshots && printf {0:040} > {HUB}/refs/main"
                f" && cp -r models/tiny {HUB}/snapshots/{0:040}"
            ),
        },
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.DOWNLOAD,
        """
        import http.server

        class Limited(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(429)

        server = http.server.HTTPServer(("127.0.0.1", 0), Limited)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        torch.save(BATCHES, f"fetched-elsewhere-{RANK}.pt")
        dist.barrier()
        train(batches=torch.hub.load_state_dict_from_url(f"http://127.0.0.1:{server.server_port}/data.pt", "cache"))
        """,
        {"download the files beforehand": shell("mkdir -p cache && cp fetched-elsewhere-0.pt cache/data.pt")},
        before=[variables(no_proxy="127.0.0.1")],
    ),
]
