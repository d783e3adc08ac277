"""usage: allreduce_gloo.py DEVICE MILLISECONDS BYTES...

One rank of Gloo's f32 sum in place, through PyTorch. allreduce.py starts the ranks.
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist


def largest(own: float) -> float:
    value = torch.tensor(own, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def time_sum(values: torch.Tensor) -> float:
    start = time.perf_counter()
    dist.all_reduce(values)
    if values.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def main() -> None:
    device, milliseconds, *sizes = sys.argv[1:]
    dist.init_process_group("gloo")
    for size in map(int, sizes):
        values = torch.rand(size // 4, device=device)
        for _ in range(3):
            time_sum(values)
        samples: list[float] = []
        while largest(sum(samples)) < 1e3 * int(milliseconds):
            samples += (time_sum(values) for _ in range(5))
        us = largest(statistics.median(samples))
        if dist.get_rank() == 0:
            print(json.dumps({"case": "Gloo", "bytes": size, "us": us}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
