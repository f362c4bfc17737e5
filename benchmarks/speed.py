"""Speed beside fairly tuned peers: one run, one thread, float64, warm.

python benchmarks/speed.py [--device cuda] [solver] [acquisition] [lookahead] [nei] [release]
"""

import argparse
import importlib

import torch
from threadpoolctl import threadpool_limits

PARTS = ["solver", "acquisition", "lookahead", "nei", "release"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda compares the GPU with the CPU")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for part in ["gpu"] if arguments.device == "cuda" else arguments.parts or PARTS:
            importlib.import_module(f"speed_{part}").report()
