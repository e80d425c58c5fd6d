"""A model whose weights, and all that is computed from them, have shapes but no numbers.

Those are torch's fake tensors. Small tensors that need no weight, such as masks and positions, stay
real. So code that asks whether a mask is all ones takes the path that it would take in training.
"""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.partition.watching.operators import arguments_by_name
from pipeviz.engine.partition.watching.tape import name_of
from pipeviz.engine.torch_internals import Operator
from pipeviz.planning.torch_internals import fake_mode, forget_tensors, is_fake

# The most bytes of a real tensor. A model has thousands of weights, and a forward few masks.
_REAL_WHILE_BUILDING, _REAL_WHILE_RUNNING = 2**16, 2**26
_CHOICES = ("topk", "argmax", "argmin", "max", "min", "sort")


class NeedsNumbers(ValueError):
    """The model reads a number that only real weights would give."""


class Weightless(torch_internals.OperatorMode):
    """Holds the weightless `model`. Run it inside a `with` block of this object."""

    supports_higher_order_operators = True

    def __init__(self, source: Callable[[], nn.Module] | nn.Module) -> None:
        super().__init__()
        self.watch: Callable[[str, Sequence[Any], Any], None] = lambda name, args, output: None
        self.made_up_choices = False
        self._fakes, self._is_building = fake_mode(), True
        if not callable(source):
            raise TypeError(f"plan takes a function that makes the model, not {source!r:.40}")
        made = source if isinstance(source, nn.Module) else self._build(source)
        if isinstance(made, GPipe):
            raise TypeError("plan cuts the model itself: give it the model, not a pipe of it")
        if not isinstance(made, nn.Module):
            raise TypeError(f"the function must return an nn.Module, not {made!r:.40}")
        if any(map(nn.parameter.is_lazy, made.parameters())):
            raise ValueError("the model has lazy layers: call it once, inside the function")
        self._is_building = False
        stand_ins: dict[int, Any] = {id(self._fakes): self._fakes}
        stand_ins |= {id(buffer): self.on_cpu(buffer) for buffer in made.buffers()}
        for module in made.modules():  # such as the weight that `weight_norm` leaves there
            held = (each for each in vars(module).values() if isinstance(each, Tensor))
            stand_ins |= {id(each): self.on_cpu(each.detach()) for each in held}
        for weight in made.parameters():
            stand_ins[id(weight)] = nn.Parameter(self._fake(weight), weight.requires_grad)
        self.model: nn.Module = copy.deepcopy(made, stand_ins)

    def _build(self, source: Callable[[], nn.Module]) -> nn.Module:
        try:
            with torch.random.fork_rng(devices=()), self:
                return source()
        except (AssertionError, RuntimeError) as error:
            if not re.search("CUDA|NVIDIA", str(error)):
                raise
            raise ValueError("a plan needs no GPU: leave .cuda() out of the function") from error

    def on_cpu(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor, which is real if that is possible and cheap."""
        if is_fake(tensor) or tensor.is_meta or tensor.nbytes > _REAL_WHILE_RUNNING:
            return self._fake(tensor).requires_grad_(tensor.requires_grad)
        return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)

    def _fake(self, tensor: Tensor) -> Tensor:
        with self._fakes:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )

    def on_operator(self, operator: Operator, args: Any, kwargs: Any, run: Any, alias: Any) -> Any:
        name = name_of(operator)
        if name == "device":  # half of all calls
            return torch.device("cpu")
        if any(map(is_fake, tensors_in((args, kwargs)))):
            output = self._without_numbers(name, operator, args, kwargs)
        else:
            output = self._fake_if_large(operator, args, kwargs)
            output = operator(*args, **kwargs) if output is None else output
        if self._is_building:
            forget_tensors(self._fakes)
        self.watch(name, (args, kwargs), output)
        return output

    def _fake_if_large(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        returns = torch_internals.schema(operator).returns if hasattr(operator, "tags") else ()
        if not returns or any(each.alias_info for each in returns):  # a view, or in place
            return None
        limit = _REAL_WHILE_BUILDING if self._is_building else _REAL_WHILE_RUNNING
        with suppress(RuntimeError), self._fakes:  # its size may depend on the numbers
            output = operator(*args, **kwargs)
            if any(tensor.nbytes > limit for tensor in tensors_in(output)):
                return output
        return None

    def _without_numbers(self, name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        if name == "_local_scalar_dense" and self._is_building:
            # An initialiser asks whether any draw is out of range, or for a scale to divide by.
            return 1.0 if args[0].is_floating_point() else 0
        if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:  # a real one takes any dtype
            with self._fakes:
                factors = [factor.bfloat16() for factor in args[:2]]
                return operator(*factors, *args[2:], **kwargs).to(args[0].dtype)
        if name in ("mm", "addmm", "convolution") and len({t.dtype for t in tensors_in(args)}) > 1:
            dtypes = " and ".join(sorted({str(each.dtype) for each in tensors_in(args)}))
            raise RuntimeError(f"a layer gets {dtypes}: give the batch the model's dtype")
        tags = set(getattr(operator, "tags", ()))
        try:
            with self._fakes:
                output = operator(*args, **kwargs)
        except RuntimeError as error:
            if tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}:
                raise NeedsNumbers(name) from error
            raise
        return self._evenly_chosen(operator, args, kwargs, output) if name in _CHOICES else output

    def _evenly_chosen(self, operator: Operator, args: Any, kwargs: Any, output: Any) -> Any:
        """A mixture of experts routes by the numbers. Here each expert gets its turn."""
        if not args[0].is_floating_point() or not args[0].dim():
            return output
        dim = arguments_by_name(operator, args, kwargs).get("dim")
        choices = args[0].numel() if dim is None else args[0].shape[dim]

        def chosen(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.long or tensor.nbytes > _REAL_WHILE_RUNNING:
                return tensor
            self.made_up_choices = True
            return (torch.arange(tensor.numel()) % choices).reshape(tensor.shape)

        return chosen(output) if isinstance(output, Tensor) else tuple(map(chosen, output))
