"""Keeping other threads' models still while one is traced.

`torch.export` patches `nn.Module` and sets flags for the whole process. So any number of threads
may run quantized models, or one thread may trace.
"""

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running: set[int] = set()
        self.tracer: int | None = None
        self.waiting = 0  # tracers, which go first so that a busy server cannot starve them


_gate = _Gate()
if hasattr(os, "register_at_fork"):  # a child has none of the other threads
    os.register_at_fork(after_in_child=lambda: _Gate.__init__(_gate))


def _start_running(me: int) -> None:
    with _gate.changed:
        _gate.changed.wait_for(lambda: _gate.tracer is None and not _gate.waiting)
        _gate.running.add(me)


@contextmanager
def running() -> Iterator[None]:
    me = threading.get_ident()
    if me in _gate.running or me == _gate.tracer:
        yield
        return
    _start_running(me)
    try:
        yield
    finally:
        with _gate.changed:
            _gate.running.discard(me)
            _gate.changed.notify_all()


@contextmanager
def tracing() -> Iterator[None]:
    me = threading.get_ident()
    if me == _gate.tracer:
        yield
        return
    was_running = me in _gate.running
    try:
        with _gate.changed:
            _gate.running.discard(me)
            _gate.waiting += 1
            _gate.changed.notify_all()
            try:
                _gate.changed.wait_for(lambda: _gate.tracer is None and not _gate.running)
            finally:
                _gate.waiting -= 1
            _gate.tracer = me
        yield
    finally:
        with _gate.changed:
            if _gate.tracer == me:
                _gate.tracer = None
            if was_running:
                _gate.running.add(me)
            _gate.changed.notify_all()


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the exporter's logs and graph dumps; failures are reported by their cause."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
