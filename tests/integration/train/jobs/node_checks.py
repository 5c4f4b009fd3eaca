"""Runs on two nodes of one rank each, which work in different folders and so share no relative path."""

import os
import shutil
from pathlib import Path

from common import Net, Run, bare_torch, raises, run_checks, warns

from rankcall import PartialState
from rankcall.utils import CheckpointError, FullyShardedDataParallelPlugin, ProjectConfiguration

RANK = PartialState().process_index
WEIGHTS, _ = bare_torch()


def on_each_node(model=None, **options):
    return Run(model, project_config=ProjectConfiguration(save_on_each_node=True), **options)


def resume(folder, **options):
    run = on_each_node(Net(seed=5), **options)
    run.accelerator.load_state(folder)
    run.epoch(skip=2).assert_weights(WEIGHTS)


def check_a_folder_that_is_not_shared_is_noticed_at_the_save():
    with raises(CheckpointError, "rank 1 cannot see the folder", "save_on_each_node=True"):
        Run(fsdp_plugin=FullyShardedDataParallelPlugin()).accelerator.save_state("unshared")
    assert os.listdir() == []
    run = Run()
    with warns("save_on_each_node=True", on_rank=1):
        run.accelerator.save_state("unshared")
    assert os.path.exists("unshared/model.safetensors") == (RANK == 0)


def check_each_node_resumes_from_its_own_disk():
    on_each_node().epoch(save_at=2, folder="own")
    assert {"model.safetensors", f"random_states_{RANK}.pkl"} <= set(os.listdir("own"))
    resume("own")


def check_saving_on_each_node_also_works_on_a_shared_disk():
    on_each_node().epoch(save_at=2, folder="../shared")
    resume("../shared")


def check_a_node_killed_before_publishing_catches_up():
    from rankcall.train.checkpoint import atomic as folder

    run = on_each_node().epoch(save_at=1, folder="late")
    publish = folder.publish
    folder.publish = publish if RANK == 0 else lambda draft, target: None
    on_each_node().epoch(save_at=2, folder="late")
    folder.publish = publish
    resume("late")
    if RANK == 1:
        shutil.rmtree("late")
        Path("own").rename("late")
    with raises(CheckpointError, "do not see the same checkpoint"):
        run.accelerator.load_state("late")


def check_fsdp_resumes_without_a_shared_disk():
    with warns("each saves the whole state"):
        on_each_node(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)).epoch(save_at=2, folder="fsdp")
    resume("fsdp", fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))


def check_hybrid_sharding_replicates_over_nodes():
    run = Run(fsdp_plugin=FullyShardedDataParallelPlugin(sharding_strategy="HYBRID_SHARD"))
    assert run.model.embed.weight.device_mesh.shape == (2, 1)
    run.epoch().assert_weights(WEIGHTS)


run_checks(globals())
