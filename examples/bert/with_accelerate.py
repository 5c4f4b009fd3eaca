"""Train a small BERT with Accelerate, on any number of processes."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from corpus import make_dataset, make_model, report
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup


class Progress:
    """The number of steps done, kept in the checkpoint."""

    def __init__(self) -> None:
        self.step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=480, help="Sequences in the training set.")
    parser.add_argument("--batch_size", type=int, default=24, help="Sequences in a step, over all processes.")
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--save_to", help="Folder for a checkpoint.")
    parser.add_argument("--save_at", type=int, default=30, help="The step after which the checkpoint is saved.")
    parser.add_argument("--resume_from", help="Folder of a checkpoint to go on from.")
    parser.add_argument("--local_rank", type=int, help="Passed by the deepspeed launcher; not used.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    accelerator = Accelerator()
    set_seed(0)

    model = make_model(args.dropout)
    loader = DataLoader(
        make_dataset(args.samples),
        batch_size=max(1, args.batch_size // accelerator.num_processes),
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    # A prepared scheduler advances once for each process, so its lengths count the batches of all of them.
    batches = args.epochs * len(loader)
    scheduler = get_linear_schedule_with_warmup(optimizer, len(loader) // 4, batches)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    if args.resume_from:
        accelerator.load_state(args.resume_from)
    first_epoch, done = divmod(progress.step, len(loader))

    losses = []
    model.train()
    for epoch in range(first_epoch, args.epochs):
        remaining = accelerator.skip_first_batches(loader, done) if epoch == first_epoch and done else loader
        for batch in remaining:
            loss = model(**batch).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(accelerator.reduce(loss.detach(), reduction="mean").item())
            progress.step += 1
            if args.save_to and progress.step == args.save_at:
                accelerator.save_state(args.save_to)
        accelerator.print(f"epoch {epoch}: loss {losses[-1]:.4f}")

    if losses:
        report(accelerator.process_index, accelerator.num_processes, losses, model)
    accelerator.end_training()


if __name__ == "__main__":
    main()
