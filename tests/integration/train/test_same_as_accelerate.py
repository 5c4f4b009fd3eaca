"""Real Accelerate is the reference: the same scripts must see the same things."""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

import rankcall
from rankcall.train.settings.handlers import adopt
from rankcall.train.unsupported import MISSING_NAMES, Refused

from integration.train.ranks import JOBS, REDIRECT, run

accelerate = pytest.importorskip("accelerate")
seeded = settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("size", [None, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_batches_rates_metrics_and_weights_are_identical(tmp_path, size):
    records = {}
    for name, prefix in {"theirs": [], "ours": [REDIRECT]}.items():
        (tmp_path / name).mkdir()
        run(tmp_path / name, size, *prefix, JOBS / "differential.py")
        records[name] = [json.loads((tmp_path / name / f"record{rank}.json").read_text()) for rank in range(size or 1)]
    for ours, theirs in zip(records["ours"], records["theirs"], strict=True):
        assert ours.keys() == theirs.keys()
        for case in theirs:
            assert ours[case] == theirs[case], case


@pytest.mark.parametrize("script", ["test_sync.py", "test_ops.py", "test_script.py"])
@pytest.mark.parametrize("size", [2, pytest.param(None, marks=pytest.mark.slow)])
def test_accelerates_own_conformance_script_passes(tmp_path, script, size):
    run(tmp_path, size, REDIRECT, Path(accelerate.__file__).parent / "test_utils" / "scripts" / script)


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Ragged:
    """A batch sampler with no batch size, as bucketing by length gives."""

    def __init__(self, size):
        self.batches = [list(range(start, min(size, start + 1 + start % 3))) for start in range(0, size, 3)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


SOURCES = {
    "in order": lambda size, batch, drop: DataLoader(range(size), batch, drop_last=drop),
    "shuffled": lambda size, batch, drop: DataLoader(range(size), batch, shuffle=True, drop_last=drop),
    "own generator": lambda size, batch, drop: DataLoader(
        range(size), batch, shuffle=True, drop_last=drop, generator=torch.Generator().manual_seed(1)
    ),
    "indexed by batch": lambda size, batch, drop: DataLoader(
        torch.arange(size), batch_size=None, sampler=BatchSampler(SequentialSampler(range(size)), batch, drop)
    ),
    "stream": lambda size, batch, drop: DataLoader(Stream(size), batch, drop_last=drop),
    "ragged": lambda size, batch, drop: DataLoader(range(size), batch_sampler=Ragged(size)),
}


@seeded
@given(
    source=st.sampled_from(sorted(SOURCES.keys() - {"indexed by batch"})),  # Accelerate fails on that one.
    size=st.integers(1, 50),
    batch=st.integers(1, 5),
    ranks=st.integers(1, 5),
    skip=st.integers(0, 3),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_every_rank_gets_the_same_batches(source, size, batch, ranks, skip, flags):
    drop, split, even, seedable = flags
    split, even = split and source != "ragged", even or source == "stream"

    def epochs(library, rank):
        torch.manual_seed(size)
        loader = library.data_loader.prepare_data_loader(
            SOURCES[source](size, batch * ranks if split else batch, drop),
            num_processes=ranks,
            process_index=rank,
            split_batches=split,
            even_batches=even,
            use_seedable_sampler=seedable,
        )
        seen = [[rows.tolist() for rows in loader] for _ in range(2)]
        seen.append([rows.tolist() for rows in library.skip_first_batches(loader, skip)])
        return seen, None if source == "stream" else len(loader), torch.rand(1).item()

    for rank in range(ranks):
        assert epochs(rankcall, rank) == epochs(accelerate, rank)


@seeded
@given(size=st.integers(1, 50), batch=st.integers(1, 5), ranks=st.integers(1, 5), split=st.booleans(), data=st.data())
def test_dropping_the_padding_leaves_each_sample_once(size, batch, ranks, split, data):
    source = data.draw(st.sampled_from(["in order", "shuffled", "indexed by batch", "stream"]))
    per_rank = []
    for rank in range(ranks):
        torch.manual_seed(0)
        plain = SOURCES[source](size, batch * ranks if split else batch, False)
        loader = rankcall.data_loader.prepare_data_loader(plain, None, ranks, rank, split)
        per_rank.append([(rows.tolist(), loader.remainder) for rows in loader])
    kept = []
    for step in zip(*per_rank, strict=True):
        gathered, remainder = [row for rows, _ in step for row in rows], step[0][1]
        kept += gathered[:remainder] if remainder > 0 else gathered
    assert sorted(kept) == list(range(size))


REFUSED = {
    "Accelerator": {
        "deepspeed_ulysses_dl_adapter",
        "delayed_fp8_autocast",
        "flag_tensor",
        "has_fp8_handler",
        "has_lomo_optimizer",
        "init_handler",
        "lomo_backward",
        "pipeline_parallel_rank",
        "scaler_handler",
        "te_recipe_handler",
    },
    "PartialState": set(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_every_public_member_is_implemented_or_refused(name):
    theirs, ours = getattr(accelerate, name), getattr(rankcall, name)
    instance = ours(parallelism_config=rankcall.ParallelismConfig()) if name == "Accelerator" else ours()
    for member in (member for member in dir(theirs()) if not member.startswith("_")):
        if member in REFUSED[name]:
            assert isinstance(getattr(ours, member), Refused)
            with pytest.raises(NotImplementedError, match=f"rankcall does not have `{name}.{member}`"):
                getattr(instance, member)
        elif inspect.isfunction(getattr(theirs, member, None)):
            expected, actual = (inspect.signature(getattr(kind, member)).parameters for kind in (theirs, ours))
            # Accelerate's decorators hide the signatures of `log` and `init_trackers`.
            assert list(actual) == list(expected) or list(expected) == ["args", "kwargs"], member
            for key, parameter in expected.items():
                if parameter.default not in (inspect.Parameter.empty, None):
                    assert actual[key].default == parameter.default, (member, key)
        else:
            getattr(instance, member)
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def public_modules():
    yield "accelerate"
    for package in (accelerate, accelerate.utils):
        yield from (module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))


@pytest.mark.parametrize("module", sorted(set(public_modules()) - {"accelerate.commands", "accelerate.utils.rich"}))
def test_every_public_name_is_there_or_explained(module):
    ours = importlib.import_module(module.replace("accelerate", "rankcall", 1))
    for name, value in list(vars(importlib.import_module(module)).items()):
        if name.startswith("_") or inspect.ismodule(value):
            continue
        if name in MISSING_NAMES:
            with pytest.raises(ImportError, match=f"rankcall does not have `{name}`. .+"):
                exec(f"from {ours.__name__} import {name}")
        elif name in ("Accelerator", "AcceleratorState", "GradientState", "PartialState", "AcceleratedOptimizer"):
            assert getattr(ours, name).__module__.startswith("rankcall.")
        else:
            getattr(ours, name)


def test_a_borrowed_function_sees_our_settings():
    from rankcall.utils.modeling import get_mixed_precision_context_manager

    rankcall.Accelerator(mixed_precision="bf16")
    with get_mixed_precision_context_manager(native_amp=True):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.bfloat16
    with pytest.raises(NotImplementedError, match="torchao"):
        rankcall.Accelerator(kwargs_handlers=[rankcall.utils.TERecipeKwargs.__new__(rankcall.utils.TERecipeKwargs)])


def test_loaders_can_be_built_by_hand():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        kinds = [getattr(library.data_loader, name) for library in (rankcall, accelerate)]
        assert [*inspect.signature(kinds[0]).parameters][:-1] == [*inspect.signature(kinds[1]).parameters][:-1]
        for options in ({"skip_batches": 1}, {"use_stateful_dataloader": True}):
            seen = []
            for kind in kinds:
                loader = kind(range(10), batch_size=4, **options)
                kinds_of = (isinstance(loader, stateful), type(loader.base_dataloader))
                seen.append(([batch.tolist() for batch in loader], kinds_of))
            assert seen[0] == seen[1]


def test_a_diffusion_job_that_saves_on_rank_0_trains_and_resumes_to_accelerates_weights(tmp_path):
    job = JOBS / "diffusion.py"
    run(tmp_path, 2, job, "theirs")
    run(tmp_path, 2, REDIRECT, job, "ours", "--epochs", 2)
    run(tmp_path, 2, REDIRECT, job, "ours", "--resume")
    ours, theirs = (torch.load(tmp_path / name / "final.pt") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_settings_take_accelerates_arguments_in_its_order():
    pairs = [(getattr(rankcall.utils, name), getattr(accelerate.utils, name, None)) for name in rankcall.utils.__all__]
    settings = [(ours, theirs) for ours, theirs in pairs if hasattr(theirs, "__dataclass_fields__")]
    assert len(settings) > 10
    for ours, theirs in settings:
        assert list(ours.__dataclass_fields__) == list(theirs.__dataclass_fields__)


def test_settings_still_imported_from_accelerate_apply(tmp_path, recwarn):
    theirs = accelerate.utils
    accelerator = rankcall.Accelerator(
        mixed_precision="fp16",
        dataloader_config=theirs.DataLoaderConfiguration(even_batches=False),
        project_config=theirs.ProjectConfiguration(tmp_path),
        gradient_accumulation_plugin=theirs.GradientAccumulationPlugin(num_steps=3),
        dynamo_plugin=theirs.TorchDynamoPlugin(backend="eager"),
        kwargs_handlers=[
            theirs.GradScalerKwargs(init_scale=4.0),
            theirs.InitProcessGroupKwargs(),
            theirs.DistributedDataParallelKwargs(static_graph=True),
        ],
    )
    assert (accelerator.even_batches, accelerator.project_dir) == (False, tmp_path)
    assert (accelerator.gradient_accumulation_steps, accelerator.scaler.get_scale()) == (3, 4.0)
    assert accelerator.ddp_handler.to_kwargs() == {"static_graph": True}
    assert accelerator.state.dynamo_plugin.to_kwargs()["backend"] == "eager"
    assert accelerator.distributed_type == accelerate.DistributedType.NO
    fsdp = adopt(
        "",
        theirs.FullyShardedDataParallelPlugin(sharding_strategy="HYBRID_SHARD", cpu_offload=True),
        rankcall.utils.FullyShardedDataParallelPlugin,
    )
    assert (fsdp.sharding(), fsdp.offloads, fsdp.saves_shards) == ((True, "node"), True, False)
    zero = adopt("", theirs.DeepSpeedPlugin(zero_stage=3, gradient_clipping=0.5), rankcall.utils.DeepSpeedPlugin)
    assert (zero.hf_ds_config.is_zero3(), zero.get_value("gradient_clipping")) == (True, 0.5)
    assert not [str(each.message) for each in recwarn if each.category is rankcall.utils.RankcallWarning]
