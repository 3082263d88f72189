import sys

import pytest
import trainers


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A small pretrained model's folder."""
    return trainers.gpt2(str(tmp_path_factory.mktemp("gpt2")))


@pytest.fixture(autouse=True)
def without_accelerates_state():
    """Workers that are forked from this process would inherit it, and each take itself for the only rank."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
