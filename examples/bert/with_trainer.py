"""Train a small BERT with the Transformers Trainer, on any number of processes."""

import argparse
import tempfile

from corpus import make_dataset, make_model, report
from transformers import Trainer, TrainingArguments, set_seed


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=480, help="Sequences in the training set.")
    parser.add_argument("--batch_size", type=int, default=12, help="Sequences in a step, on each process.")
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--deepspeed", help="A DeepSpeed JSON config.")
    parser.add_argument("--local_rank", type=int, help="Passed by the deepspeed launcher; not used.")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as output_dir:
        settings = TrainingArguments(
            output_dir=output_dir,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            deepspeed=args.deepspeed,
            logging_first_step=True,
            logging_steps=0.1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            average_tokens_across_devices=False,  # BERT averages its own loss.
        )
        set_seed(0)
        trainer = Trainer(model=make_model(), args=settings, train_dataset=make_dataset(args.samples))
        trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    report(settings.process_index, settings.world_size, losses, trainer.model)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
