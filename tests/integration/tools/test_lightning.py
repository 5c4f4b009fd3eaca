"""`rankcall python train.py` on real Lightning and Fabric, whose rank 0 starts rank 1."""

import pytest

pytestmark = pytest.mark.slow

TRAINER = """
    import lightning, torch, torch.distributed as dist

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if __name__ == "__main__":
        from meter import Meter

        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, callbacks=[Meter()])
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, **options)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), 4))
"""
METER = """
    import lightning, torch

    class Meter(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3 and {condition}:
                {action}

        def on_train_end(self, trainer, _):
            print(f"rank {{trainer.global_rank}} took {{trainer.global_step}} steps", flush=True)
"""
REDUCE = "trainer.strategy.reduce(torch.ones(3))"
FABRIC = """
    import lightning, torch

    fabric = lightning.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(4):
        fabric.backward(loss := model(torch.randn(4, 4)).mean())
        optimizer.step()
    if fabric.is_global_zero:
        fabric.all_gather(loss)
    fabric.barrier()
"""


def fit(bench, condition, action, strategy="ddp"):
    """The script is the user's own, and its callback comes from an installed package."""
    (packages := bench.folder / "site-packages").mkdir()
    bench.script(METER.format(condition=condition, action=action), "site-packages/meter.py")
    bench.script(TRAINER)
    return bench.start(f"python job.py {strategy}", {"PYTHONPATH": str(packages)})


def first_line(cause):
    return cause["locations"][0]["ranks"], cause["locations"][0]["text"]


@pytest.mark.spares("collective-mismatch")
def test_trainer_trains(bench):
    job = fit(bench, "True", REDUCE).succeeds()
    assert job.codes == []
    assert "rank 0 took 8 steps" in job.stdout and "rank 1 took 8 steps" in job.stdout


@pytest.mark.fires("collective-mismatch")
def test_callback_that_reduces_on_one_rank_is_named(bench):
    cause = fit(bench, "trainer.is_global_zero", REDUCE).fails("collective-mismatch")
    assert first_line(cause) == ([0], REDUCE)
    assert "meter.py:" in cause["fix"]


@pytest.mark.fires("rank-crashed")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_exception_on_the_rank_that_lightning_started_is_the_cause(bench, strategy):
    job = fit(bench, "trainer.global_rank == 1", "raise KeyError('labels')", strategy)
    assert job.wait() != 0
    assert (job.cause["code"], first_line(job.cause)) == ("rank-crashed", ([1], "raise KeyError('labels')"))


@pytest.mark.fires("collective-mismatch")
def test_fabrics_gather_on_one_rank_is_named(bench):
    bench.script(FABRIC)
    cause = bench.start("python job.py").fails("collective-mismatch")
    assert [place["text"] for place in cause["locations"]] == ["fabric.all_gather(loss)", "fabric.barrier()"]
