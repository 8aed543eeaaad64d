import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs/pytorch"


@pytest.mark.parametrize("name", ["bert.py", "llama.py"])
def test_the_examples_pass_their_own_audit(name):
    assert runpy.run_path(str(EXAMPLES / name), run_name="__main__")["audit"]["verdict"] == "pass"
