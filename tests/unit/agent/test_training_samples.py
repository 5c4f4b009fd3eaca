from rankcall.agent.training_samples import SampleQueue
from rankcall.model.calls import Frame
from rankcall.model.training import Order, Trouble


def test_a_sample_leaves_with_its_rank_and_only_the_users_line_redacted(tmp_path):
    (script := tmp_path / "train.py").write_text("for batch in load('hunter2'):\n")
    stack = [Frame("/env/site-packages/torch/utils/data/dataloader.py", 7), Frame(str(script), 1, "main")]
    queue = SampleQueue(lambda text: text.replace("hunter2", "***"))
    queue.add(3, [Order(step=9, sampler="S", has_epochs=True, stack=stack), Trouble(checks=[], error="no hunter2")])
    order, trouble = queue.take()
    assert (order.rank, order.stack) == (3, [Frame(str(script), 1, text="for batch in load('***'):")])
    assert trouble.error == "no ***"
    assert queue.take() == []
