"""torch keeps `no_grad`, autocast and the like per thread. This carries them to other threads."""

import contextvars
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state import switches

T = TypeVar("T")


class CallerContext:
    """The calling thread's settings, to be put around a worker's task or a later recompute."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._variables = contextvars.copy_context()
        self._grad_enabled = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._function_modes = torch_internals.function_modes()
        self._heeds_subclasses = torch_internals.heeds_subclasses()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.amp.is_autocast_available(kind)
        }
        self._attention_kernels = switches.reading(switches.ATTENTION_KERNELS)
        # The rest is objects that were never meant for several threads. They are honoured by
        # staying on the calling thread.
        self.can_leave_thread = not (
            self._function_modes
            or torch_internals.dispatch_modes()
            or torch_internals.has_saved_tensor_hooks()
            or torch_internals.under_function_transform()
            or torch_internals.is_profiling()
            or torch.jit.is_tracing()
        )

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` as if the caller did."""
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled() != self._inference:
                stack.enter_context(torch.inference_mode(self._inference))
            if torch.is_grad_enabled() != self._grad_enabled:
                stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for kind, (enabled, dtype) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    # A cached cast of a weight would tie the micro-batches' graphs together.
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if torch_internals.function_modes() != self._function_modes:
                stack.enter_context(torch_internals.only_function_modes(self._function_modes))
            if self._heeds_subclasses and not torch_internals.heeds_subclasses():
                stack.enter_context(torch_internals.heeding_subclasses())
            if not switches.stand_at(self._attention_kernels):
                stack.enter_context(switches.set_to(self._attention_kernels))
            return self._variables.copy().run(function)

    def for_backward(self) -> AbstractContextManager[Any]:
        """Leave autocast, as a training loop does before it calls `backward()`."""
        stack = ExitStack()
        for kind, (enabled, _) in self._autocast.items():
            if enabled:
                stack.enter_context(torch.autocast(kind, enabled=False))
        return stack
