"""Fine-tunes the example's BERT with PEFT's LoRA, the way PEFT's own recipe does. Usage: lora.py BASE FOLDER"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from torch.utils.data import DataLoader
from transformers import BertForMaskedLM

from rankcall import Accelerator
from rankcall.utils import set_seed

sys.path.insert(0, str(Path(__file__).parents[4] / "examples" / "bert"))
from corpus import make_dataset

base, folder = sys.argv[1], Path(sys.argv[2])


def train(resume, recipe_policy):
    accelerator = Accelerator()
    model = BertForMaskedLM.from_pretrained(base)
    set_seed(resume)  # A resumed run must not depend on its own starting values.
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["query", "value"]))
    if recipe_policy and getattr(accelerator.state, "fsdp_plugin", None) is not None:
        accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
    loader = DataLoader(make_dataset(192), 24 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if accelerator.is_fsdp2:
        own_unit = [hasattr(module, "unshard") for name, module in model.named_modules() if name.endswith("A.default")]
        assert own_unit == [recipe_policy] * 4
    if resume:
        accelerator.load_state(folder / "state")
    model.train()
    for step, batch in enumerate(accelerator.skip_first_batches(loader, 3 * resume), 3 * resume + 1):
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == 3:
            accelerator.save_state(folder / "state")
    accelerator.unwrap_model(model).save_pretrained(
        folder / ("resumed" if resume else "unbroken"),
        state_dict=accelerator.get_state_dict(model),
        is_main_process=accelerator.is_main_process,
    )
    accelerator.wait_for_everyone()
    return accelerator


train(resume=0, recipe_policy=False)
train(resume=1, recipe_policy=True).end_training()
