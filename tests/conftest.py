import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # beside a real one, torch would take it for the accelerator
    from tests import simulated_device  # noqa: F401

torch.set_num_threads(1)
settings.register_profile("phidro", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("phidro")


@pytest.fixture
def device():
    """The GPU of a test that is marked gpu: a real one if there is one."""
    return "cuda" if torch.cuda.is_available() else "sim"
