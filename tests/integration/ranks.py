"""Two gloo ranks on the CPU, which stay up between tests because they take seconds to start."""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import traceback
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

WORLD_SIZE = 2
TIMEOUT_SECONDS = 90
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Ranks:
    def __init__(self, new_rendezvous_file):
        self._new_rendezvous_file = new_rendezvous_file
        self._processes = {}  # by their pipes

    def call(self, function, *arguments, **options):
        if not self._processes:
            self._start()
        try:
            for pipe in self._processes:
                pipe.send_bytes(pickle.dumps((function, arguments, options)))
            return self._results()
        except BaseException:
            self.stop()  # the other rank may be stuck in a collective
            raise

    def stop(self):
        for pipe, process in self._processes.items():
            process.kill()
            process.join()
            pipe.close()
        self._processes = {}

    def _start(self):
        context, address = multiprocessing.get_context("spawn"), self._new_rendezvous_file().as_uri()
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, address, theirs), daemon=True)
            with theirs, mock.patch.dict(os.environ, _ENVIRONMENT):
                process.start()
            self._processes[ours] = process

    def _results(self):
        results = {}
        while pending := [pipe for pipe in self._processes if pipe not in results]:
            if not (ready := wait(pending, TIMEOUT_SECONDS)):
                pytest.fail(f"{len(pending)} of the ranks gave no answer in {TIMEOUT_SECONDS} s: a deadlock?")
            for pipe in ready:
                results[pipe], failure = pickle.loads(pipe.recv_bytes())
                if failure:
                    pytest.fail(failure, pytrace=False)
        return [results[pipe] for pipe in self._processes]


def _serve(rank, address, pipe):
    faulthandler.enable()  # or a crash would only close the pipe
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=WORLD_SIZE)
    while True:
        request = pipe.recv_bytes()
        try:
            function, arguments, options = pickle.loads(request)
            answer = pickle.dumps((function(*arguments, **options), None))
        except Exception:
            answer = pickle.dumps((None, f"On rank {rank}:\n{traceback.format_exc()}"))
        pipe.send_bytes(answer)
