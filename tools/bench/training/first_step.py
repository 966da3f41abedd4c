"""Prints the seconds that one way takes to be set up, and then for its first step. It runs in a new process."""

import sys
import time

import torch

from tools.bench.training.ways import Job, Way, build

if __name__ == "__main__":
    name, model, batch, tokens = sys.argv[1:]
    job = Job(model, int(batch), int(tokens))
    built = build(job, torch.device("cuda"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    way = Way(name, job, built)
    middle = time.perf_counter()
    way.step().item()
    print(middle - start, time.perf_counter() - middle)
