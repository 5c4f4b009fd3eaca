import copy
import inspect
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

from rankcall.utils import AORecipeKwargs, AutocastKwargs, GradScalerKwargs, TorchDynamoPlugin, UnsupportedError

from integration.train.jobs.common import Net, Run, adamw, bare_torch, fresh


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_model_really_computes_in_16_bits_and_returns_fp32(name, dtype):
    run, inside = Run(mixed_precision=name, kwargs_handlers=[GradScalerKwargs(init_scale=64)]), []
    run.model.head.register_forward_hook(lambda module, inputs, output: inside.append(output.dtype))
    run.epoch().assert_weights(bare_torch()[0], tolerance=0.02)
    assert (set(inside), run.outputs.dtype) == ({dtype}, torch.float32)
    assert run.norms == pytest.approx(bare_torch()[1], rel=0.05)
    with run.accelerator.autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == dtype
        with run.accelerator.autocast(AutocastKwargs(enabled=False)):
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_an_overflow_skips_the_optimizer_and_the_scheduler_and_lowers_the_scale(tmp_path):
    run = Run(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=2.0**40)]).epoch()
    run.assert_weights(Net().state_dict(), tolerance=0)
    assert run.accelerator.optimizer_step_was_skipped and run.schedule.last_epoch == 0
    run.accelerator.save_state(tmp_path)
    resumed = Run(mixed_precision="fp16").accelerator
    resumed.load_state(tmp_path)
    assert resumed.scaler.get_scale() == 2.0**34


def test_the_scheduler_of_an_optimizer_that_wraps_another_advances_under_fp16():
    class Wrapper(torch.optim.Optimizer):
        """Like Lookahead, it does not call `Optimizer.__init__`."""

        def __init__(self, parameters):
            inner = self.inner = adamw(parameters)
            self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
            self._optimizer_step_pre_hooks = OrderedDict()

        def step(self, closure=None):
            return self.inner.step(closure)

        def zero_grad(self, set_to_none=True):
            self.inner.zero_grad(set_to_none)

    run = Run(optimizer=Wrapper, mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=64)]).epoch()
    assert run.schedule.last_epoch == 6 and not run.accelerator.optimizer_step_was_skipped


def test_a_wrapped_model_can_be_inspected_copied_pickled_and_unwrapped():
    accelerator = fresh(mixed_precision="bf16")
    model, inputs = accelerator.prepare(accelerator.prepare(nn.Linear(2, 2))), torch.full((2,), 1 / 3)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(inputs), model(inputs))
        nn.init.zeros_(twin.weight)
        assert not torch.equal(twin(inputs), model(inputs))
    assert "forward" not in vars(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_fp8_on_a_cpu_is_refused_not_swapped():
    with pytest.raises(UnsupportedError, match="cpu cannot compute in fp8"):
        fresh(mixed_precision="fp8")


def test_emulated_fp8_converts_the_inner_layers_and_trains():
    float8 = pytest.importorskip("torchao.float8")
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    accelerator = fresh(
        mixed_precision="fp8", kwargs_handlers=[AORecipeKwargs(float8.Float8LinearConfig(emulate=True))]
    )
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    assert [type(layer).__name__ for layer in model] == ["Linear", "Float8Linear", "Linear"]
    before = model[1].weight.detach().clone()
    accelerator.backward(model(torch.ones(16, 16)).square().mean())
    optimizer.step()
    assert not torch.equal(model[1].weight, before)


@pytest.mark.parametrize("regional", [False, True])
def test_the_launchers_dynamo_settings_compile_the_model(monkeypatch, regional):
    graphs = []
    name = f"counting_{regional}".lower()
    torch._dynamo.register_backend(lambda graph, inputs: graphs.append(graph) or graph.forward, name)
    torch._dynamo.reset()
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", name.upper())
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", str(regional))

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Layer() for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)

        def forward(self, x):
            return torch.tanh(x @ self.weight)

    model, inputs = Stack(), torch.ones(2, requires_grad=True)
    expected, names = model(inputs), list(model.state_dict())
    model = fresh(mixed_precision="no").prepare(model)
    assert torch.equal(model(inputs), expected) and list(model.state_dict()) == names
    assert [graph.code.count("torch.tanh") for graph in graphs] == [1 if regional else 3]


def test_a_compiled_model_trains_under_autocast():
    Run(mixed_precision="bf16", dynamo_plugin=TorchDynamoPlugin("eager")).epoch().assert_weights(bare_torch()[0], 0.02)
