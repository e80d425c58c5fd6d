"""Lets a watcher stand between a forward and the modules and custom Functions that it calls.

Hooks would not do: they run inside a class's own `__call__`, and a Function has none. So the
classes are patched for the length of one watch. Other threads pass straight through.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

# Takes the module or the Function's class, the original method, and its args and kwargs.
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

one_watch_at_a_time = threading.RLock()


@contextmanager
def intercepting(model: nn.Module, on_module: Handler, on_function: Handler) -> Iterator[None]:
    """Send this thread's calls of modules, and of each Function's `forward`, to the handlers."""
    thread = threading.current_thread()

    def rerouted(original: Any, handler: Callable[..., Any]) -> Any:
        @functools.wraps(original, assigned=(), updated=())  # `apply` reads only the signature
        def method(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread:
                return handler(original, args, kwargs)
            return original(*args, **kwargs)

        return method

    def call_module(original: Any, args: Any, kwargs: Any) -> Any:
        return on_module(args[0], functools.partial(original, args[0]), args[1:], kwargs)

    def skip_checkpoint(_: Any, args: Any, kwargs: Any) -> Any:
        function, _keeps_rng, *inputs = args  # the pipeline has checkpoints of its own
        return function(*inputs)

    classes = {base for module in model.modules() for base in type(module).__mro__}
    forwards = {function: function.forward for function in _subclasses(Function)}
    with one_watch_at_a_time, ExitStack() as undo:
        for owner in classes:
            if "__call__" in vars(owner):
                patch(undo, owner, "__call__", rerouted(vars(owner)["__call__"], call_module))
        for function, forward in forwards.items():
            patched = rerouted(forward, functools.partial(on_function, function))
            patch(undo, function, "forward", staticmethod(patched))
        without_checkpoint = rerouted(CheckpointFunction.apply, skip_checkpoint)
        patch(undo, CheckpointFunction, "apply", staticmethod(without_checkpoint))
        yield


def patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
