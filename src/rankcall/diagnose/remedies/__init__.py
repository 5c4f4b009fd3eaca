"""The fix for this very fault, for live jobs and logs alike.

`table` has each remedy's text. `errors` chooses one from the messages in `signs`, and `hangs` from stacks and calls.
"""

from rankcall.diagnose.remedies.errors import for_error
from rankcall.diagnose.remedies.hangs import for_mismatch, for_stall
from rankcall.diagnose.remedies.table import Advice, Remedy, advised

__all__ = ["Advice", "Remedy", "advised", "for_error", "for_mismatch", "for_stall"]
