import importlib.util

import pytest

HAS_TORCH = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
if HAS_TORCH:
    import torch

    # Every model and example is then made on the device.
    if torch.cuda.is_available():
        torch.set_default_device("cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: it stays on the CPU even where there is a GPU")


class Skipped(pytest.File):
    def collect(self):
        pytest.skip("it needs torch and transformers", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if not HAS_TORCH and module_path.name.startswith("test_torch_"):
        return Skipped.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def seeded(request):
    if HAS_TORCH:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        if torch.cuda.is_available():
            is_on_cpu = request.node.get_closest_marker("cpu") is not None
            torch.set_default_device("cpu" if is_on_cpu else "cuda")
