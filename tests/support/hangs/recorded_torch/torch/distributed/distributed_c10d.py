from types import SimpleNamespace

_world = SimpleNamespace(pg_names={}, pg_group_ranks={}, default_pg=None)


class Work:
    def wait(self):
        pass


class ProcessGroup:
    """It is its own backend."""

    _device_types = ("cuda",)

    def __init__(self, name):
        self.group_name, self.count = name, 0

    def _get_backend(self, device):
        return self

    def name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.count

    def send(self, tensors, peer, tag):
        return Work()

    recv = recv_anysource = send


def _new_process_group_helper(group_size, group_rank, global_ranks_in_group, backend, group_name, group_desc, timeout):
    group = ProcessGroup(group_name)
    _world.pg_names[group] = group_name
    _world.default_pg = _world.default_pg or group
    return group


def _update_default_pg(group):
    _world.default_pg = group
