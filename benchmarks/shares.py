"""Where the time goes, for the rows of `engine` that miss their goal. It needs a Unix timer.

The pipeline runs on one thread, which is stopped every millisecond. The CPU time since the last
stop goes to the innermost function of pipeviz that is running.
"""

import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from time import thread_time
from types import FrameType

import torch

import pipeviz as pv
from benchmarks.engine import MODELS, by_backward, by_step, cut, recorded, toy
from benchmarks.measuring import Figure

_TORCH = "the layers and autograd"
# A function, as "folder/file.py:name", belongs to the first part that it matches.
_PARTS = {
    _TORCH: r":(Stage\.forward|gradients|_watched|_RandomCall\.run_with)$",
    "a hook on each node": r"recording/visits",
    "describing nodes and what they save": r"recording/(capture|ledger)",
    "events": r"recording/",
    "summing gradients": r"fidelity/gradients",
    "guards": r"fidelity/",
    "recomputation": r"graph/recomputation",
    "tagging and walking the graph": r"graph/(tagging|walk|backward|links|reentrant)",
    "plumbing nodes": r"graph/|dependency|checkpoint|stream",
    "running tasks, and freeing their graphs": r"engine/(?!torch_internals)",
}


def part_of(frame: FrameType | None) -> str:
    while frame:
        if "/pipeviz/engine/" in (file := frame.f_code.co_filename):
            function = f"{file.rpartition('/pipeviz/')[2]}:{frame.f_code.co_qualname}"
            for part, pattern in _PARTS.items():
                if re.search(pattern, function):
                    return part
        frame = frame.f_back
    return _TORCH


def shares(title: str, work: Callable[[], object], seconds: float = 20) -> Iterator[Figure]:
    spent: Counter[str] = Counter()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        elapsed = thread_time() - last
        # A signal that arrives inside torch is heard as the next function begins.
        spent[part_of(frame.f_back if frame and frame.f_lasti <= 4 else frame)] += elapsed
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        last = thread_time()

    work()
    began = last = thread_time()
    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    while thread_time() - began < seconds:
        work()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    for part, own in spent.most_common():
        yield Figure(f"{title}: {part}", "", 100 * own / spent.total(), unit=" %")


def measure() -> Iterator[Figure]:
    def on_one_thread(model: torch.nn.Sequential, x: torch.Tensor, mode: str) -> tuple:
        pipe = cut(pv.GPipe, model, mode)
        pipe.parallel = False
        return pipe, x

    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    yield from shares("toy", partial(by_backward, *on_one_thread(*toy(), "except_last")))
    for name, build in MODELS.items():
        step = partial(by_step, *on_one_thread(*build(), "never"))
        yield from shares(f"`step`, {name}", step)
    yield from shares(f"recorded `step`, {name}", partial(recorded, step))
    torch.set_num_threads(cores)
