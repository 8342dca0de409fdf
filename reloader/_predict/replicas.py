"""Data-parallel groups that compute the same rows, as under tensor parallelism. One of them writes the directory."""

import collections
import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from reloader._outputs import Directory, another_job, claimed
from reloader._ranks import Channel, Failure, Session, global_rank, wire


class _Calls(collections.Counter[str]):
    """How often this rank has predicted into each directory."""

    def __init__(self, session: Session) -> None:
        super().__init__()


@contextlib.contextmanager
def claimed_by_one_group(
    path: pathlib.Path, channel: Channel, job: dict[str, Any], seed: int, resume: bool, is_in_a_group: bool
) -> Iterator[Directory]:
    """The group that comes first writes. The others get a directory that `is_followed`, and wait for it at the end."""
    world = Channel.of()
    if not is_in_a_group or channel.size == world.size:
        with claimed(path, channel, job, seed, resume) as directory:
            yield directory
        return
    session = world.session
    calls = session.part(_Calls)
    calls[str(path)] += 1
    name = f"predictions {path} {calls[str(path)]}"
    if channel.on_first(lambda: session.board.first(f"{name} writer", global_rank()) == global_rank()):
        manager = _writing(path, channel, job, seed, resume, session, name)
    else:
        manager = _following(path, job, session, name)
    with manager as directory:
        yield directory


@contextlib.contextmanager
def _writing(
    path: pathlib.Path, channel: Channel, job: dict[str, Any], seed: int, resume: bool, session: Session, name: str
) -> Iterator[Directory]:
    try:
        with claimed(path, channel, job, seed, resume) as directory:
            if not channel.rank:
                session.board.post_bytes(f"{name} start", wire.encode((job, directory)).numpy().data)
            yield directory
    except BaseException as error:
        session.board.first(f"{name} end", dataclasses.asdict(Failure.of(global_rank(), error)))
        raise
    if not channel.rank:
        session.board.first(f"{name} end", {})


@contextlib.contextmanager
def _following(path: pathlib.Path, job: dict[str, Any], session: Session, name: str) -> Iterator[Directory]:
    board = session.board

    def wait_for(note: str) -> None:
        session.wait(
            lambda: board.has(f"{name} {note}") or board.has(f"{name} end"),
            lambda: session.require_alive(board.read(f"{name} writer")),
        )
        failure = board.read(f"{name} end")
        if failure:
            raise Failure(**failure).error()

    wait_for("start")
    theirs, directory = wire.decode(np.frombuffer(board.read_bytes(f"{name} start") or b"", np.uint8))
    if theirs != job:
        raise another_job(path, "another group of ranks is writing other predictions there")
    yield dataclasses.replace(directory, path=path, is_followed=True)
    wait_for("end")
