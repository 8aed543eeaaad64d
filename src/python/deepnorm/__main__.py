"""Both commands in one: `python -m deepnorm --arch ...`, `python -m deepnorm verify ...`."""

import os
import sys

from ._core import main

if __name__ == "__main__":
    words = sys.argv[1:]
    if words[:1] in (["calc"], ["sim"]):  # As ./run takes them.
        del words[0]
    sys.exit(main([os.fsencode(word) for word in words]))
