"""A replaced pod's load from a peer, beside a raw loopback socket into touched memory. Each node is a process."""

import contextlib
import logging
import socket

import torch

from .checkpoints import MIB, Node, in_turns, timed


def raw_socket(sender: Node, target: torch.Tensor) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender.call("send_raw", listener.getsockname()[1], target.nbytes)
        with listener.accept()[0] as connection:

            def receive() -> None:
                connection.send(b"!")
                view = memoryview(target.numpy())
                while view:
                    view = view[connection.recv_into(view) :]

            return timed(receive)


def from_peer(holder: Node, into: dict, has_waited: bool) -> float:
    """A pod that has waited for its place, as while it imports its libraries, has allocated the memory for its part."""
    for tensor in into.values():
        tensor.zero_()
    with contextlib.closing(Node()) as new:
        offers = new.offer(), holder.offer()
        if has_waited:
            new.call("allocate_ahead", offers[1:])
        holder.call("begin_round", number := next(holder.rounds), 1, offers)
        new_memory = 0 if has_waited else sum(tensor.nbytes for tensor in into.values())
        seconds = timed(lambda: new.enter(number, *offers).load(into), new_memory)
    assert all(tensor.min() == 1 for tensor in into.values())
    return seconds


def measure(size: int, count: int, repeats: int) -> None:
    with contextlib.closing(Node()) as holder:
        target = torch.ones(size, dtype=torch.uint8).share_memory_()  # Or each fork would make its pages untouched.
        state = {f"layer.{index}.weight": part for index, part in enumerate(target.view(torch.float32).chunk(count))}
        for tensor in state.values():
            tensor.fill_(1)
        holder.enter(1, holder.offer()).save(state, 0)
        raw, ready, cold = in_turns(
            2 * repeats + 1,
            lambda: raw_socket(holder, target),
            lambda: from_peer(holder, state, has_waited=True),
            lambda: from_peer(holder, state, has_waited=False),
        )
    print(
        f"{size // MIB} MiB in {count} tensors: a raw socket into touched memory takes {1000 * raw:.0f} ms\n"
        f"  a replaced pod's load              {1000 * ready:5.0f} ms = {ready / raw:.2f}x\n"
        f"  with no time to allocate ahead     {1000 * cold:5.0f} ms = {cold / raw:.2f}x",
        flush=True,
    )


def main(repeats: int) -> None:
    logging.getLogger("flytekitplugins_elastic").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # As in a worker that shares its node.
    for count in (8, 2000):
        measure(1024 * MIB, count, repeats)
