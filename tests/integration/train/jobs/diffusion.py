"""A job in the shape of diffusers' training scripts. It imports Accelerate, and runs on rankcall through redirect.py.

It has a frozen encoder, an average of the weights, hooks that save the model in its own format, checkpoints that the
main process saves and prunes alone, and a resume from the newest folder.
"""

import argparse
import copy
import os
import shutil

import accelerate
import torch
from accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate.utils import ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2, project_config=ProjectConfiguration(args.output))
set_seed(0)
images = torch.randn(32, 8)
encoder = nn.Linear(8, 4).requires_grad_(False).to(accelerator.device)
denoiser = nn.Sequential(nn.Linear(5, 16), nn.SiLU(), nn.Dropout(0.1), nn.Linear(16, 4))
average = copy.deepcopy(denoiser).to(accelerator.device)
assert accelerate.state.is_initialized() and accelerate.state.AcceleratorState().deepspeed_plugin is None


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        for name, model in {"denoiser": models[0], "average": average}.items():
            os.makedirs(os.path.join(folder, name), exist_ok=True)
            torch.save(model.state_dict(), os.path.join(folder, name, "weights.pt"))
        weights.pop()


def load_hook(models, folder):
    for name, model in {"denoiser": models.pop(), "average": average}.items():
        model.load_state_dict(torch.load(os.path.join(folder, name, "weights.pt")))


def saved_steps():
    return sorted(int(name.split("-")[1]) for name in os.listdir(args.output) if name.startswith("checkpoint"))


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
optimizer = torch.optim.AdamW(denoiser.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1, (1 + count) / 6))
denoiser, optimizer, loader, schedule = accelerator.prepare(
    denoiser, optimizer, DataLoader(images, 2, shuffle=True), schedule
)
os.makedirs(args.output, exist_ok=True)
steps_per_epoch, step = len(loader) // 2, 0
if args.resume:
    step = saved_steps()[-1]
    accelerator.load_state(os.path.join(args.output, f"checkpoint-{step}"))

for _ in range(step // steps_per_epoch, args.epochs):
    for batch in loader:
        with accelerator.accumulate(denoiser):
            latents = encoder(batch)
            noise, level = torch.randn_like(latents), torch.rand(len(latents), 1, device=latents.device)
            loss = nn.functional.mse_loss(denoiser(torch.cat([latents + level * noise, level], 1)), noise)
            mean_loss = accelerator.gather(loss.repeat(2)).mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(denoiser.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            for slow, fast in zip(average.parameters(), denoiser.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
            if step % 2 == 0 and accelerator.is_main_process:
                for old in saved_steps()[:-1]:
                    shutil.rmtree(os.path.join(args.output, f"checkpoint-{old}"))
                accelerator.save_state(os.path.join(args.output, f"checkpoint-{step}"))
                get_logger(__name__).info(f"Saved step {step}, at a loss of {mean_loss:.3f}")

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    weights = {"denoiser": accelerator.unwrap_model(denoiser).state_dict(), "average": average.state_dict()}
    torch.save(weights, os.path.join(args.output, "final.pt"))
accelerator.end_training()
