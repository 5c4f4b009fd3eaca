"""Goes on from a checkpoint that two FSDP ranks saved, on however many ranks this job has."""

import sys

from common import Net, Run, bare_torch, warns

for folder in sys.argv[1:]:
    run = Run(Net(seed=5))
    with warns("saved by 2 ranks"):
        run.accelerator.load_state(folder)
    # A scheduler counts the batches of all ranks, so its count depends on their number.
    run.schedule.scheduler.last_epoch = 2 * run.accelerator.num_processes
    run.epoch(skip=2).assert_weights(bare_torch()[0])
run.accelerator.wait_for_everyone()
run.accelerator.end_training()
