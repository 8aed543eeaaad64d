"""Holds the estimates of --narrow against real runs, in cases that are drawn at random.

    python3 tests/bench/narrow.py build/bin/deepnorm-sim

It takes about 20 minutes of one core.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from typing import Any

SCHEMES = ("deepnorm", "postln", "preln", "sandwich", "completep", "depth-mup", "keel", "subln")
#: The flags, the feed-forward width over the width, the head size, and the heads to a key.
BLOCKS = {
    "gpt": ("--activation gelu", 4, 64, 1),
    "paper": ("", 2, 32, 1),
    "llama": ("--activation swiglu --norm rmsnorm --positions rotary --biases none", 3.5, 128, 8),
    "qwen": ("--activation swiglu --norm rmsnorm --positions rotary --qk-norm head", 3, 128, 4),
}
#: The width, the layers and the real run's trials.
SIZES = ((1024, 6, 8), (1024, 16, 4), (1024, 40, 4), (2048, 2, 4), (2048, 8, 3), (4096, 4, 2))
SIZES += ((8192, 1, 2),)


def drawn(draw: random.Random, width: int) -> str:
    block = draw.choice(list(BLOCKS))
    flags, ratio, size, group = BLOCKS[block]
    heads, scheme = width // size, draw.choice(SCHEMES)
    return (
        f"--scheme {scheme} --optimizer {draw.choice(('sgd', 'adam', 'lamb', 'muon'))} "
        f"--train {draw.choice(('matrices', 'all'))} --arch {draw.choice(('encoder', 'decoder'))} "
        f"--width {width} --ffn {int(ratio * width)} --heads {heads} --kv-heads {heads // group} "
        f"{flags} --compare none"
    )


def result(words: str) -> Any:
    command = [sys.argv[1], *words.split(), "--json", *sys.argv[2:]]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["results"][
        0
    ]


def main() -> None:
    draw, counts = random.Random(1), Counter[str]()
    for width, layers, trials in SIZES * 6:
        words = f"measure --layers {layers} {drawn(draw, width)}"
        estimate = result(f"{words} --narrow")
        (own,), (real,) = estimate["points"], result(f"{words} --trials {trials}")["points"]
        ratio, (low, high) = own["rate"] / real["rate"], own["rate_ci"]
        is_doubted = "no power" in (estimate["note"] or "")
        counts["rates"] += 1
        counts["within 15%"] += abs(ratio - 1) <= 0.15
        counts["in the interval"] += low <= real["rate"] <= high
        counts["no power fits"] += is_doubted
        ends = f"[{low / real['rate']:.2f}, {high / real['rate']:.2f}]"
        print(f"{ratio:.2f} {ends}{' no power fits' * is_doubted}: {words}", flush=True)
    for _ in range(10):
        words = f"verify --depths 4,12,32 {drawn(draw, 1024)}"
        own, real = result(f"{words} --narrow"), result(f"{words} --trials 2")
        counts[f"{own['verdict']} where the real one is {real['verdict']}"] += 1
        slopes = (f"{each['verdict']} {each['slope']:+.2f}" for each in (own, real))
        print(*slopes, words, sep=": ", flush=True)
    for name, count in counts.items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
