"""Runs on four ranks: a Transformers model, which Transformers splits by itself where a plan asks for that."""

import torch
from common import fresh, run_checks
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from transformers import DistributedConfig, LlamaConfig, LlamaForCausalLM

from rankcall import ParallelismConfig, PartialState

PartialState()  # Transformers saves on rank 0 only once the ranks have joined.
MESHES = {
    "shards": ({"dp_shard_size": 4}, None),
    "tensors": ({"tp_size": 4}, {"tp_size": 4}),
    "shards of tensors": ({"dp_shard_size": 2, "tp_size": 2}, {"fsdp_size": 2, "tp_size": 2}),
}


def check_a_transformers_model_trains_and_saves_on_a_mesh():
    tokens = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    alone = LlamaForCausalLM(
        LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
    )
    alone.save_pretrained("llama")
    PartialState().wait_for_everyone()
    stepper = torch.optim.SGD(alone.parameters(), 0.5)
    for batch in tokens.split(4):
        alone(input_ids=batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
        stepper.step()
        stepper.zero_grad()
    for name, (sizes, plan) in MESHES.items():
        config = ParallelismConfig(**sizes)
        accelerator = fresh(parallelism_config=config)
        model = LlamaForCausalLM.from_pretrained("llama", distributed_config=plan and DistributedConfig(**plan))
        model, stepper, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.5), DataLoader(tokens, 4 // config.data_parallel_size)
        )
        for batch in loader:
            accelerator.backward(model(input_ids=batch, labels=batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            stepper.step()
            stepper.zero_grad()
        accelerator.unwrap_model(model).save_pretrained(f"llama {name}", is_main_process=accelerator.is_main_process)
        accelerator.wait_for_everyone()
        trained = load_file(f"llama {name}/model.safetensors")
        torch.testing.assert_close(trained, dict(alone.state_dict()), atol=1e-5, rtol=0)


run_checks(globals())
