"""The data and the model that both BERT examples train. Nothing is downloaded.

The text is the language reference that ships with Python, and the tokenizer is built from it on the spot.
"""

import re
import sys
from collections import Counter
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
from transformers import BertConfig, BertForMaskedLM

SPECIAL = ["[PAD]", "[UNK]", "[MASK]"]
UNKNOWN, MASK = 1, 2
VOCABULARY_SIZE = 1024
SEQUENCE_LENGTH = 32
MASKED_PER_SEQUENCE = 5
NOT_SCORED = -100


def tokenize() -> torch.Tensor:
    """The whole text as ids of its most common words and signs."""
    words = re.findall(r"\w+|[^\w\s*=+|-]", " ".join(topics[name] for name in sorted(topics)).lower())
    common = [word for word, _ in Counter(words).most_common(VOCABULARY_SIZE - len(SPECIAL))]
    ids = {word: index for index, word in enumerate(SPECIAL + common)}
    return torch.tensor([ids.get(word, UNKNOWN) for word in words])


def make_dataset(size: int) -> list[dict[str, torch.Tensor]]:
    """Masked sequences. Each hides the same number of words, so a batch's loss is the mean of its rows' losses."""
    generator = torch.Generator().manual_seed(0)
    rows = tokenize().unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    dataset = []
    for row in rows[torch.randperm(len(rows), generator=generator)[:size]]:
        hidden = torch.randperm(SEQUENCE_LENGTH, generator=generator)[:MASKED_PER_SEQUENCE]
        labels = torch.full_like(row, NOT_SCORED).index_copy(0, hidden, row[hidden])
        dataset.append({"input_ids": row.index_fill(0, hidden, MASK), "labels": labels})
    return dataset


def make_model(dropout: float = 0.0) -> BertForMaskedLM:
    """A two-layer BERT with random weights."""
    config = BertConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
        max_position_embeddings=SEQUENCE_LENGTH,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return BertForMaskedLM(config)


def checksum(model: torch.nn.Module) -> float:
    """The sum of the weights' magnitudes. Call it on every rank: sharded weights are gathered."""
    parameters = list(model.parameters())
    gathered = nullcontext()
    if any(hasattr(parameter, "ds_id") for parameter in parameters):  # ZeRO-3
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(parameters)
    with gathered, torch.no_grad():
        whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in parameters]  # FSDP2
        return sum(weights.double().abs().sum().item() for weights in whole)


def report(rank: int, world_size: int, losses: list[float], model: torch.nn.Module) -> None:
    """Print one line in one write, so that the ranks' lines do not mix."""
    sys.stdout.write(
        f"rank {rank} of {world_size}: first loss {losses[0]:.6f} last loss {losses[-1]:.6f} "
        f"checksum {checksum(model):.6f}\n"
    )
    sys.stdout.flush()
