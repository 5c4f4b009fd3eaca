"""Runs the real launchers' own code on each row of a matrix, up to where they would start ranks.

Usage: originals.py ROWS.json RESULTS.json. One process serves all rows, since importing the three takes seconds.
Only the GPUs are faked.
"""

import contextlib
import json
import os
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import torch.distributed.run as torchrun
from accelerate.commands import launch as accelerate
from accelerate.utils import launch as accelerate_utils
from deepspeed.accelerator import get_accelerator
from deepspeed.launcher import launch as deepspeed_node
from deepspeed.launcher import runner as deepspeed
from torch.distributed.elastic.utils import macros

IMPORTED = {"PYTORCH_NVML_BASED_CUDA_CHECK": os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]}


def run(row):
    result = {}

    def elastic_launch(config, entrypoint):
        def start(*arguments):
            result["elastic"] = {
                "nodes": config.max_nodes,
                "ranks": config.nproc_per_node,
                "node_rank": config.rdzv_configs.get("rank"),
                "endpoint": config.rdzv_endpoint,
                "run_id": config.run_id,
                "role": config.role,
                "max_restarts": config.max_restarts,
                "signals": config.signals_to_handle,
                "shutdown_timeout": config.shutdown_timeout,
            }
            result["ranks"] = [
                ([entrypoint, *macros.substitute(arguments, str(local_rank))], dict(os.environ))
                for local_rank in range(config.nproc_per_node)
            ]

        return start

    def popen(command, env, *_, **__):
        if command[0] == "deepspeed":
            os.environ.update(env | IMPORTED)
            deepspeed.main(command[1:])
        elif "deepspeed.launcher.launch" in command:
            with mock.patch.dict(os.environ, env, clear=True), mock.patch.object(sys, "argv", command[3:]):
                deepspeed_node.main()
        else:
            result.setdefault("ranks", []).append((command, dict(env)))
        return mock.Mock(returncode=0, poll=lambda: 0)

    gpus = SimpleNamespace(device_count=lambda: row["gpus"])
    patches = [
        (torchrun, "elastic_launch", elastic_launch),
        (accelerate, "_run_subprocess", popen),
        (accelerate, "is_bf16_available", lambda *_: True),
        (accelerate, "get_torch_accelerator_backend", lambda: ("cuda", gpus)),
        (accelerate_utils, "get_torch_accelerator_backend", lambda **_: ("cuda", gpus)),
        (accelerate_utils, "is_fp8_available", lambda: True),
        (accelerate_utils, "is_port_in_use", lambda port: False),
        (get_accelerator(), "device_count", gpus.device_count),
        (deepspeed, "subprocess", SimpleNamespace(Popen=popen)),
        (deepspeed_node, "subprocess", SimpleNamespace(Popen=popen)),
        (deepspeed_node, "time", SimpleNamespace(sleep=lambda seconds: None)),
    ]
    dialect, *argv = shlex.split(row["command"])
    with contextlib.ExitStack() as undo:
        for patch in patches:
            undo.enter_context(mock.patch.object(*patch))
        environ = row["environ"] | (IMPORTED if dialect == "deepspeed" else {})
        undo.enter_context(mock.patch.dict(os.environ, environ, clear=True))
        if dialect == "accelerate":
            accelerate.launch_command(accelerate.launch_command_parser().parse_args(argv))
        elif dialect == "torchrun":
            torchrun.run(torchrun.parse_args(argv))
        else:
            deepspeed.main(argv)
    return result


def flags():
    parsers = {"accelerate": accelerate.launch_command_parser(), "torchrun": torchrun.get_args_parser()}
    with mock.patch("argparse.ArgumentParser.parse_args", lambda parser, args: parser):
        parsers["deepspeed"] = deepspeed.parse_args()
    return {
        name: {option: action.nargs != 0 for action in parser._actions for option in action.option_strings}
        for name, parser in parsers.items()
    }


if __name__ == "__main__":
    with open(sys.argv[1]) as rows, open(sys.argv[2], "w") as results:
        json.dump({"rows": [run(row) for row in json.load(rows)], "flags": flags()}, results)
