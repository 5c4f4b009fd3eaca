"""Reads from a GPU, which is made up here: its events finish when the test says so."""

from types import SimpleNamespace

from rankcall.probe.training.device import Device


class Tensor:
    is_cuda, device = True, "cuda:0"

    def __init__(self, value, dtype="float32"):
        self.value, self.dtype = value, dtype

    def to(self, device, non_blocking):
        assert (device, non_blocking) == ("cpu", True)
        return SimpleNamespace(tolist=lambda: self.value)


def test_numbers_come_back_in_their_places_and_order_once_the_gpu_has_got_through_them():
    events, delivered = [], []

    def record_event():
        events.append(event := SimpleNamespace(done=False, query=lambda: event.done))
        return event

    names = {name: name for name in ("strided", "float16", "bfloat16", "float32", "float64", "int16", "int32", "int64")}
    torch = SimpleNamespace(
        Tensor=Tensor,
        nn=SimpleNamespace(Parameter=Tensor),
        _C=SimpleNamespace(_len_torch_dispatch_stack=int),
        stack=lambda tensors: Tensor([each.value for each in tensors]),
        cuda=SimpleNamespace(current_stream=lambda _: SimpleNamespace(record_event=record_event)),
        **names,
    )
    device = Device(torch)
    device.read([[Tensor(1.5), None, Tensor(7, "int32")], [2.5, Tensor(3.5)]], lambda *both: delivered.append(both))
    device.read([[4]], delivered.append)
    events[0].done = True
    device.collect()
    assert not delivered
    events[1].done = True
    device.collect()
    assert delivered == [([1.5, None, 7], [2.5, 3.5]), [4]]
