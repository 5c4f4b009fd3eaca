import pytest
import torch

from rankcall import Accelerator
from rankcall.tracking import GeneralTracker
from rankcall.train import tracking
from rankcall.utils import RankcallWarning, is_mlflow_available, is_wandb_available

from integration.train.ranks import run


def test_tensorboard_gets_numbers_and_text(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run", {"lr": 0.1, "layers": [1, 2]})
    accelerator.log({"loss": torch.tensor(0.5), "note": "fine"}, step=3)
    with pytest.warns(RankcallWarning, match="did not get 'rows'"):
        accelerator.log({"rows": [1, 2]})
    assert accelerator.get_tracker("tensorboard", unwrap=True).log_dir == str(tmp_path / "run")
    accelerator.end_training()
    written = events.EventAccumulator(str(tmp_path / "run")).Reload()
    assert [(event.step, event.value) for event in written.Scalars("loss")] == [(3, 0.5)]
    assert written.Tags()["tensors"] == ["note/text_summary"]


def test_a_scripts_own_tracker_is_driven():
    calls = []

    class Own(GeneralTracker):
        name = "own"

        @property
        def tracker(self):
            return calls

        def store_init_configuration(self, values):
            calls.append(values)

        def log(self, values, step=None, **kwargs):
            calls.append((values, step, kwargs))

    accelerator = Accelerator(log_with=[Own()])
    with pytest.warns(RankcallWarning, match="call init_trackers first"):
        accelerator.log({"loss": 2})
    accelerator.init_trackers("run", {"lr": 1})
    accelerator.log({"loss": 1}, 2, {"own": {"commit": True}})
    assert accelerator.get_tracker("own", unwrap=True) == [{"lr": 1}, ({"loss": 1}, 2, {"commit": True})]
    with pytest.raises(ValueError, match="There are: own"):
        accelerator.get_tracker("wandb")


def test_a_further_tracker_comes_from_accelerate_and_a_registered_one_by_its_name(monkeypatch):
    theirs = pytest.importorskip("accelerate.tracking")

    class Recorder(theirs.GeneralTracker):
        name, requires_logging_directory, tracker = "recorder", False, None

        def __init__(self, project):
            self.seen = [project]

        @theirs.on_main_process
        def log(self, values, step=None):
            self.seen.append(values)

    monkeypatch.setattr(tracking, "LOGGER_TYPE_TO_CLASS", {})
    monkeypatch.setattr(tracking, "is_installed", lambda package: True)
    monkeypatch.setitem(theirs.LOGGER_TYPE_TO_CLASS, "clearml", Recorder)
    tracking.register_tracker_class(Recorder)
    accelerator = Accelerator(log_with=["clearml", "recorder"])
    accelerator.init_trackers("run")
    accelerator.log({"loss": 1})
    assert [each.seen for each in accelerator.trackers] == [["run", {"loss": 1}]] * 2


LOGGING = """
import sys, torch
from rankcall import Accelerator
accelerator = Accelerator(log_with=sys.argv[1])
accelerator.init_trackers("the project's name", {"width": 17})
accelerator.log({"my_loss": torch.tensor(0.375)}, step=3)
accelerator.wait_for_everyone()
accelerator.end_training()
"""


@pytest.mark.slow
@pytest.mark.skipif(not is_wandb_available(), reason="needs wandb")
def test_wandb_records_one_offline_run_for_two_ranks(tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": tmp_path, "HOME": tmp_path}
    run(tmp_path, 2, "-c", LOGGING.replace("the project's name", "project"), "wandb", env=env)
    (record,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert all(part in record.read_bytes() for part in (b"my_loss", b"0.375", b"width"))


@pytest.mark.slow
@pytest.mark.skipif(not is_mlflow_available(), reason="needs mlflow")
def test_mlflow_records_one_run_for_two_ranks(tmp_path):
    env = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    reading = """
if accelerator.is_main_process:
    import mlflow
    (found,) = mlflow.search_runs(experiment_names=["the project's name"], output_format="list")
    assert (found.data.params, found.data.metrics) == ({"width": "17"}, {"my_loss": 0.375})
    assert found.info.status == "FINISHED"
"""
    run(tmp_path, 2, "-c", LOGGING + reading, "mlflow", env=env)
