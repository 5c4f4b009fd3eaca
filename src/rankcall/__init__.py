"""rankcall: distributed PyTorch training that either trains or says why it cannot."""

__version__ = "0.1.0"
