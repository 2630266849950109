"""The main loop of a worker process: `python worker_main.py FILE FUNCTION [FOLDER...]`.

It calls that function of that file for each request on standard input, with the folders added to `sys.path`. It is run
by its path and imports nothing of Tensorkiln, so that it starts fast. `runtime.process.workers` is the other end.
"""

import marshal
import os
import sys
import threading
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from io import BufferedIOBase
from queue import SimpleQueue

#: Ends the line before each message. Whatever else comes through the pipe was printed by a library.
_MARK = b"\0tensorkiln\0\n"
_LENGTH_BYTES = 8
_STACK_BYTES = 16 << 20


def send(pipe: BufferedIOBase, message: tuple[object, ...]) -> None:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    pipe.write(_MARK + len(data).to_bytes(_LENGTH_BYTES) + data)
    pipe.flush()


def receive(pipe: BufferedIOBase) -> tuple[object, ...]:
    """Raises EOFError once the other end has gone, with what it printed last."""
    printed = b""
    while line := pipe.readline():
        if line.endswith(_MARK):
            message: tuple[object, ...] = marshal.loads(pipe.read(int.from_bytes(pipe.read(_LENGTH_BYTES))))
            return message
        printed += line
    raise EOFError(printed.decode(errors="replace"))


def _answer(function: Callable[..., object], requests: SimpleQueue[tuple[object, ...]]) -> None:
    try:
        with open(1, "wb", closefd=False) as replies:
            send(replies, ())  # Ready.
            while True:
                send(replies, (function(*requests.get()),))
    except BaseException as error:
        sys.stderr.write(f"{type(error).__name__}: {error}\n")
    finally:
        os._exit(1)


def _main(file: str, name: str, *folders: str) -> None:
    """This thread only listens, so the process ends with its parent even in the middle of a long call."""
    sys.path += folders
    spec = spec_from_file_location("handler", file)
    assert spec
    assert spec.loader
    # Before the first read: on Windows, loading a library can block while another thread reads standard input.
    spec.loader.exec_module(module := module_from_spec(spec))
    requests: SimpleQueue[tuple[object, ...]] = SimpleQueue()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer, args=(getattr(module, name), requests), daemon=True).start()
    with open(0, "rb") as pipe:
        try:
            while True:
                requests.put(receive(pipe))
        except EOFError:
            os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
