"""Every use of what `distributed` does not document. pyproject.toml bounds its version for this module."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from distributed import Client, Worker

_HANDLER = "micefleet"


def is_connected(client: Client) -> bool:
    return client.status == "running"


def connection_of(client: Client) -> dict[str, Any]:
    """The arguments with which another client reaches the same scheduler."""
    return {"address": client.scheduler.address, "security": client.security}  # type: ignore[union-attr]


def memory_limit(worker: Worker) -> int | None:
    return worker.memory_manager.memory_limit


def thread_count(worker: Worker) -> int:
    return worker.state.nthreads


def have_ended(worker: Worker, keys: Iterable[str]) -> bool:
    """Whether none of these tasks waits or runs here. One that was cancelled runs on."""
    tasks = worker.state.tasks
    return all(tasks[key].state in ("memory", "error", "released") for key in keys if key in tasks)


def is_closing(worker: Worker) -> bool:
    return worker.status.name in ("closing", "closed")


def event_loop(worker: Worker) -> asyncio.AbstractEventLoop:
    return worker.loop.asyncio_loop  # type: ignore[attr-defined]


async def living_workers(worker: Worker) -> dict[str, int]:
    """Their threads, by address."""
    return await worker.scheduler.ncores()


async def run_on_peer(worker: Worker, address: str, function: Callable[..., None]) -> None:
    """`Client.run`, with no client."""
    await worker.rpc(address).run(function=pickle.dumps(function))


def answer_peers(worker: Worker, answer: Callable[[bytes], Awaitable[bytes]]) -> None:
    """`answer` takes one argument, named `order`."""
    worker.handlers[_HANDLER] = answer


async def ask_peer(worker: Worker, address: str, order: bytes) -> bytes:
    """Over the workers' own connections. Raises OSError if the peer is gone."""
    return await getattr(worker.rpc(address), _HANDLER)(order=order)
