"""Saving and loading, each beside the least that it could cost. The servers are in processes of their own."""

import contextlib
import ctypes
import itertools
import logging
import mmap
import multiprocessing
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil
import torch
import torch.distributed.checkpoint as dcp

from flytekitplugins_elastic.checkpoint.client.connection import Client
from flytekitplugins_elastic.checkpoint.client.session import Session
from flytekitplugins_elastic.checkpoint.server.server import CheckpointServer

MIB = 2**20


def serve(orders: Connection) -> None:
    """Runs a server, and the sending end of the raw socket."""
    server = CheckpointServer("127.0.0.1")
    orders.send(server.address)
    while True:
        method, arguments = orders.recv()
        if method == "send_raw":
            port, size = arguments
            data = b"x" * size
            with socket.create_connection(("127.0.0.1", port)) as connection:
                orders.send(None)
                connection.recv(1)
                connection.sendall(data)
        else:
            answer = getattr(server, method)(*arguments)
            orders.send(answer and answer.result())


class Node:
    def __init__(self) -> None:
        self._orders, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,), daemon=True)
        self._process.start()
        self._address = self._orders.recv()
        self.rounds = itertools.count(2)

    def call(self, method: str, *arguments: object):
        self._orders.send((method, arguments))
        return self._orders.recv()

    def offer(self) -> tuple:
        return "127.0.0.1", 1, self.call("inventory")

    def enter(self, number: int, *offers: tuple) -> Session:
        self.call("begin_round", number, 0, offers)
        return Session(Client(self._address, 0, 0, len(offers)))

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def level(size: int) -> None:
    """Makes new memory cost the same in every measure: never malloc's leftovers, nor pages that a hypervisor took."""
    ctypes.CDLL(None).malloc_trim(0)
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def timed(action: Callable[[], object], new_memory: int = 0) -> float:
    if new_memory:
        level(new_memory)
    began = time.perf_counter()
    kept = action()  # Freeing it is no part of the time.
    seconds = time.perf_counter() - began
    del kept
    return seconds


def in_turns(repeats: int, *measures: Callable[[], float]) -> list[float]:
    return [
        statistics.median(column) for column in zip(*([m() for m in measures] for _ in range(repeats)), strict=True)
    ]


def async_save(state: dict) -> float:
    with tempfile.TemporaryDirectory() as folder:
        pending = []
        stall = timed(lambda: pending.append(dcp.async_save(state, checkpoint_id=folder, no_dist=True)))
        pending[0].result()
        return stall


def torch_save(state: dict) -> float:
    with tempfile.NamedTemporaryFile() as file:
        return timed(lambda: torch.save(state, file.name))


def measure(size: int, count: int, device: str, repeats: int) -> None:
    with contextlib.closing(Node()) as node:
        state = {f"layer.{i}.weight": torch.ones(size // count // 4, device=device) for i in range(count)}
        reused = [torch.zeros(tensor.shape, pin_memory=device == "cuda") for tensor in state.values()]
        session, steps, shared_before = node.enter(1, node.offer()), iter(range(10**6)), psutil.virtual_memory().shared

        def copy() -> None:
            for target, source in zip(reused, state.values(), strict=True):
                target.copy_(source)

        def save() -> None:
            session.save(state, next(steps), None)

        save(), save()
        ours, plain = in_turns(5 * repeats, lambda: timed(save), lambda: timed(copy))
        extra = (psutil.virtual_memory().shared - shared_before) / size
        others = in_turns(repeats, lambda: torch_save(state), lambda: async_save(state))
        load, clone = in_turns(
            2 * repeats - 1,
            lambda: timed(lambda: session.load(None), size),
            lambda: timed(lambda: [t.clone() for t in reused], size),
        )
    print(
        f"{size // MIB} MiB in {count} tensors on {device}, using {extra:.2f}x that much memory\n"
        f"  save {1000 * ours:6.1f} ms = {ours / plain:.2f}x a copy into reused memory ({1000 * plain:.1f} ms); "
        f"torch.save {1000 * others[0]:.0f} ms, dcp.async_save {1000 * others[1]:.0f} ms\n"
        f"  load {1000 * load:6.1f} ms = {load / clone:.2f}x a copy into new memory ({1000 * clone:.1f} ms)",
        flush=True,
    )


def main(repeats: int) -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("flytekitplugins_elastic").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # As in a worker that shares its node.
    for size in (1024 * MIB, 100 * MIB):
        for count in (8, 2000):
            measure(size, count, "cpu", repeats)
    if torch.cuda.is_available():
        measure(4096 * MIB, 8, "cuda", repeats)
