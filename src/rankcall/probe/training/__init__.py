"""The rank's half of the training checks. The rest of the probe uses only the names below.

The checks run in the rank's own threads and leave samples, as `rankcall.model.training` defines them, in a queue.
"""

from .hooks import flush, install, steps, take

__all__ = ["flush", "install", "steps", "take"]
