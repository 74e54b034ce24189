"""`make bench`, or `make bench ONLY="step pause"`. Run it on an idle machine."""

import subprocess
import sys

BENCHMARKS = [
    "step",
    "attached",
    "nesting",
    "internals",
    "pause",
    "state",
    "startup",
    "sweep",
    "search",
    "finding",
    "ranks",
    "guards",
    "seek",
    "streams",
    "flat",
    "background",
    "shared_list",
    "results",
    "following",
    "chaos",
]

for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n== {name} ==", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
