from torch.distributed import distributed_c10d

__all__ = ["distributed_c10d", "is_available"]


def is_available():
    return True
