import os
import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def fresh_process_state():
    """Tests that run in pytest's own process each start as a new script would, on the CPU."""
    from rankcall.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if theirs := sys.modules.get("accelerate.state"):
        theirs.AcceleratorState._reset_state(reset_partial_state=True)
        theirs.GradientState._reset_state()
