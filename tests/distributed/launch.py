"""Runs a function on several real processes, which talk over loopback."""

import os
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def join(rank, size, folder, timeout=60):
    """Join the group: NCCL if there is a GPU for every rank, and gloo otherwise."""
    on_gpus = torch.cuda.device_count() >= size
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )


def device():
    return (
        torch.device("cuda", torch.cuda.current_device())
        if dist.get_backend() == "nccl"
        else torch.device("cpu")
    )


def _main(rank, function, size, folder, args, joins):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    if joins:
        join(rank, size, folder)
    torch.save(function(rank, size, folder, *args), f"{folder}/result{rank}")
    if dist.is_initialized():
        dist.destroy_process_group()


def launch(function, size, folder, *args, joins=True, exit_codes=None, timeout=400):
    """What `function(rank, size, folder, *args)` returned on each rank that exited with 0."""
    folder.mkdir(exist_ok=True)
    # Ranks are forked from a server that has only imported these, which takes seconds.
    context = mp.get_context("forkserver")
    context.set_forkserver_preload(["kfacopt", "pytest", "torch.distributed.fsdp"])
    ranks = [
        context.Process(target=_main, args=(rank, function, size, folder, args, joins))
        for rank in range(size)
    ]
    deadline = time.monotonic() + timeout
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    assert codes == (exit_codes or [0] * size), f"{codes}; None is a rank that hung"
    return [
        torch.load(folder / f"result{r}", map_location="cpu") for r in range(size) if codes[r] == 0
    ]
