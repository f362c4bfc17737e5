"""Speed beside fairly tuned peers: one run, one thread, float64, warm.

python -m benchmarks.speed [lockstep] [solver] [transport] [acquisition] [lookahead] [nei]
                           [release] [launches] [rollouts]
python -m benchmarks.speed --device cuda [--out FILE]
"""

import argparse
import importlib
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

PARTS = ["lockstep", "solver", "transport", "acquisition", "lookahead", "nei", "release", "launches", "rollouts"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda compares the GPU with the CPU")
    parser.add_argument("--out", type=Path, default=Path("results/speed-cuda.md"), help="where that table goes")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if arguments.device == "cuda":
            importlib.import_module("benchmarks.speed_gpu").report("cuda", arguments.out)
        else:
            for part in arguments.parts or PARTS:
                importlib.import_module(f"benchmarks.speed_{part}").report()
