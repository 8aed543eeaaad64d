import importlib.util

import pytest

HAS_TORCH = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


class Skipped(pytest.File):
    def collect(self):
        pytest.skip("it needs torch and transformers", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if not HAS_TORCH and module_path.name.startswith("test_torch_"):
        return Skipped.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def seeded():
    if HAS_TORCH:
        import torch

        torch.manual_seed(0)
        torch.set_num_threads(1)
