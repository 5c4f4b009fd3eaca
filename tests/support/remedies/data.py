"""Errors of samples, batches and loaders."""

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, shell, write

LOADER = "    from torch.utils.data import DataLoader\n"
# Another thread holds the lock at the moment of the fork, as one that logs may.
GUARDED = (
    LOADER
    + """
    LOCK = threading.Lock()

    class Guarded(list):
        def __getitem__(self, index):
            with LOCK:
                return super().__getitem__(index)

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        with LOCK if RANK == 0 else contextlib.nullcontext():
            batches = iter(DataLoader(Guarded(BATCHES[0]), 2, num_workers=1, multiprocessing_context="fork"))
        train(batches=batches)
"""
)

CASES = [
    Case(
        Remedy.PAD_THE_BATCH,
        LOADER
        + """
    samples = [torch.randn(length, 8) for length in (3, 5, 4, 4)]
    train(batches=DataLoader(samples, 2))
        """,
        {
            "in the data set": edit("length, 8)", "length, 8)[:3]"),
            "in a `collate_fn`": edit("samples, 2", "samples, 2, collate_fn=nn.utils.rnn.pad_sequence"),
        },
    ),
    Case(
        Remedy.PAD_TOKEN,
        """
        import tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<e>": 0, "a": 1}, "<e>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<e>")
        model = gpt("GPT2ForSequenceClassification")
        batch = tokenizer(["a", "a a"], padding=True, return_tensors="pt")
        train(DDP(model), lambda model, _: model(**batch, labels=torch.tensor([0, 1])).loss)
        """,
        {
            "`tokenizer.pad_token = tokenizer.eos_token`, and the model's `config.pad_token_id`": edit(
                "batch = ",
                "tokenizer.pad_token = tokenizer.eos_token\n"
                "model.config.pad_token_id = tokenizer.pad_token_id\nbatch = ",
            )
        },
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.DROP_LAST,
        LOADER + "    train(DDP(nn.BatchNorm1d(8)), batches=DataLoader(torch.randn(9, 8), 4))",
        {"`drop_last=True`": edit("8), 4)", "8), 4, drop_last=True)")},
    ),
    Case(
        Remedy.NO_SAMPLES,
        LOADER
        + """
    samples = [sample for sample in torch.randn(8, 8) if len(sample) < 8]
    train(batches=DataLoader(samples, 4, shuffle=True))
        """,
        {"any filter": edit("< 8", "<= 8")},
    ),
    Case(Remedy.SHAPES, "train(DDP(nn.Linear(16, 8)))", {"the model's settings": edit("16", "8")}),
    Case(
        Remedy.INDEX_TOO_LARGE,
        """
        labels = torch.tensor([1, 2, 3, 3])
        train(DDP(nn.Linear(8, 3)), lambda model, batch: nn.functional.cross_entropy(model(batch), labels))
        """,
        {"a label must be below the number of classes": edit("3, 3])", "3, 3]) - 1")},
    ),
    Case(
        Remedy.INDEX_TOO_LARGE,
        "model = gpt()\ntrain_gpt(model, tokens=(1, 2, 16))",
        {"`resize_token_embeddings`": edit("train_gpt", "model.resize_token_embeddings(17)\ntrain_gpt")},
        "a new token",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.BAD_SAMPLE,
        """
        import glob, numpy, PIL.Image
        images = [numpy.array(PIL.Image.open(path), "float32") for path in glob.glob("*.pgm")]
        train(batches=map(torch.from_numpy, images))
        """,
        {"drop it": shell("rm 2.pgm")},
        before=[write("1.pgm", "P2 8 1 255 1 2 3 4 5 6 7 8 "), write("2.pgm", "<html>Not found</html>")],
    ),
    Case(
        Remedy.NO_FORK,
        GUARDED,
        {
            '`DataLoader(..., multiprocessing_context="spawn")`': edit('"fork"', '"spawn"'),
            "`num_workers=0`": edit('num_workers=1, multiprocessing_context="fork"', "num_workers=0"),
        },
        code="rank-stuck",
        says="loader worker",
        joined=False,
        policy={"hang_timeout": 12},
    ),
    Case(
        Remedy.NO_FORK,
        GUARDED.replace(" if RANK == 0 else contextlib.nullcontext()", ""),
        {"`num_workers=0`": edit('num_workers=1, multiprocessing_context="fork"', "num_workers=0")},
        name="on-every-rank",
        code="job-stalled",
        says="loader worker",
        joined=False,
        start="rankcall",
        policy={"hang_timeout": 12},
    ),
    Case(
        Remedy.NO_WORKERS,
        GUARDED.replace('multiprocessing_context="fork"', "timeout=3").replace(
            " if RANK == 0 else contextlib.nullcontext()", ""
        ),
        {"`num_workers=0`": edit("num_workers=1, timeout=3", "num_workers=0")},
        code="rank-stuck",
        joined=False,
    ),
]
