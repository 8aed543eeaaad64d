"""Starts local ranks from one server, which imports PyTorch and transformers once for them all."""

import multiprocessing

import torch

SLOW_TO_IMPORT = ["torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]


def on_two_ranks(function, folder):
    multiprocessing.set_forkserver_preload(SLOW_TO_IMPORT)
    torch.multiprocessing.start_processes(function, (folder,), nprocs=2, start_method="forkserver")
