"""A loss may run the model again, with its adapters off or in eval mode, as DPO's does.

Under `step` the other stages are at work meanwhile, and must not find their layers like that.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from pipeviz.engine.fidelity.guards import Guards


class ModelInLoss:
    """Gives the loss the pipeline to itself, if it calls a layer of an earlier stage."""

    def __init__(self, reached: list[nn.Module], stages: list[nn.Module], guards: Guards) -> None:
        earlier = {module for stage in stages[:-1] for module in stage.modules()} if reached else ()
        self._suspects = [module for module in reached if module in earlier]
        self._guards, self._calls_layers = guards, False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Most losses that reach the model only read from it. The first call tells."""
        suspects, self._suspects = self._suspects, []
        with ExitStack() as stack:
            if suspects or self._calls_layers:
                stack.enter_context(self._guards.alone())
            for module in suspects:
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_pre_hook(self._note_call))
            yield

    def _note_call(self, *_: object) -> None:
        self._calls_layers = True
