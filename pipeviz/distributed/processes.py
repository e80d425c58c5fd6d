"""Starts a group of local processes, runs one function on each, and leaves nothing behind.

`multiprocessing` cannot do this from a notebook: it sends classes by name, and a new process has
never seen the notebook's cells. cloudpickle sends them by value. Everything passes through one
private folder, so the only sockets are those between the ranks, on the loopback interface.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from pipeviz.console import printable
from pipeviz.distributed import pickling

Answer = TypeVar("Answer")

_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5
# Run by its path: as a module, it would first import all this package, which takes seconds.
_WORKER = Path(__file__).with_name("worker.py")


def on_processes(
    function: Callable[[], Answer], ranks: int, *, backend: str = "gloo", timeout: float
) -> list[Answer]:
    """What `function` returns on each rank of a new process group; the first error is raised."""
    try:
        work = pickling.dumps(function)
    except Exception as error:
        raise TypeError(
            f"the model, the batch or the loss cannot be sent to another process: {error}. "
            "Open files, locks and widgets cannot, not even as globals that a layer uses"
        ) from error
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="pipeviz-"))
        processes: list[subprocess.Popen[bytes]] = []
        cleanup.callback(_delete, folder)
        cleanup.callback(_show_output, folder)
        cleanup.callback(_stop, processes)
        (folder / "work").write_bytes(work)
        for rank in range(ranks):
            processes.append(_start(folder, rank, ranks, backend))
        return _answers(folder, processes, timeout)


def _start(folder: Path, rank: int, ranks: int, backend: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
        "PYTHONIOENCODING": "utf-8",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    worker = [str(_WORKER), str(folder), str(rank), str(ranks), backend]
    with (folder / f"output-{rank}").open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", *worker],
            env=environment,
            stdin=subprocess.PIPE,  # the worker exits when this closes, even if we are killed
            stdout=output,
            stderr=subprocess.STDOUT,
            # An interrupt is for us alone. The first says so on POSIX, the second on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """End the ranks. `sys.executable` may be a launcher, and the real Python a child of it."""
    try:
        if sys.platform == "win32":
            # No signal reaches that child. It leaves when its input closes, and then its launcher.
            for process in processes:
                assert process.stdin
                process.stdin.close()
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(each.poll() is None for each in processes) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        else:
            for process in processes:
                if process.poll() is None:
                    with suppress(OSError):  # it has just ended
                        os.killpg(process.pid, signal.SIGKILL)
    finally:
        for process in processes:
            process.kill()
            assert process.stdin
            process.stdin.close()
            process.wait()


def _delete(folder: Path) -> None:
    """Windows deletes no file that is open, as one may be for a moment after its process ends."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while True:
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        if time.monotonic() > deadline:
            warnings.warn(f"{folder} is still in use, so it was not deleted", stacklevel=2)
            return
        time.sleep(_POLL_SECONDS)


def _show_output(folder: Path) -> None:
    for path in sorted(folder.glob("output-*")):
        for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
            print(printable(f"[rank {path.name.removeprefix('output-')}] {line}"))


def _answers(folder: Path, processes: list[subprocess.Popen[bytes]], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    paths = [folder / f"answer-{rank}" for rank in range(len(processes))]
    while late := [rank for rank, path in enumerate(paths) if not path.exists()]:
        errors = list(folder.glob("error-*"))
        # A crash comes before the errors that it causes on other ranks; let it show first.
        time.sleep(10 * _POLL_SECONDS if errors else _POLL_SECONDS)
        for rank, process in enumerate(processes):
            if process.poll() is not None:
                raise RuntimeError(
                    f"the process of rank {rank} ended with exit code {process.returncode} "
                    "before the step was done; anything that it printed is above"
                )
        if errors:
            raise _error(min(errors, key=lambda path: path.stat().st_mtime_ns))
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"ranks {late} had not finished after {timeout:g} s; a larger timeout= waits longer"
            )
    return [pickle.loads(path.read_bytes()) for path in paths]


def _error(path: Path) -> BaseException:
    pickled, summary, traceback = pickle.loads(path.read_bytes())
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(summary)
    error.add_note(f"Raised on rank {path.name.removeprefix('error-')}:\n{traceback}")
    return error
