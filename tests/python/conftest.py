import importlib.util

import pytest

HAS_TORCH = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
collect_ignore_glob = [] if HAS_TORCH else ["test_torch_*"]


@pytest.fixture(autouse=True)
def seeded():
    if HAS_TORCH:
        import torch

        torch.manual_seed(0)
        torch.set_num_threads(1)
