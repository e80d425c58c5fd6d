"""`pv.pipeline` cuts any model, as its author wrote it. `partition/watching/` says how."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any, Self

from torch import nn

from pipeviz.engine import torch_internals
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.partition.partition import Partition, Stages
from pipeviz.engine.partition.watching.arguments import as_arguments, with_argument_names
from pipeviz.engine.partition.watching.cut_model import CutModel
from pipeviz.engine.partition.watching.cutting import Request, check_request
from pipeviz.engine.partition.watching.effects import forbid_training_on
from pipeviz.engine.runtime.settings import Settings
from pipeviz.trace.cut import Cut


def pipeline(
    model: nn.Module,
    batch: Any,
    stages: int | None = None,
    *,
    cut: Iterable[str] | None = None,
    **options: Any,
) -> GPipe:
    """Cut a model into stages. The result is called as the model is, and has the model's weights.

    Args:
        model: any module. It is not changed, and still works alone.
        batch: an example: a tensor, a tuple of positional arguments, or a mapping of keyword
            arguments. `step` and `verify` take theirs in the same form, of any size.
        stages: how many. They get about the same work, which is counted and not timed.
        cut: instead, the name of the module that starts each stage after the first.
        options: those of `GPipe`, such as `chunks`, `devices` and `checkpoint`.
    """
    if "balance" in options:
        raise TypeError("pipeline takes stages=4 or cut=[names]; balance= is for pipeviz.GPipe")
    model = model._model if isinstance(model, ModelPipe) else model  # a cell that is run again
    return ModelPipe(model, batch, check_request(model, stages, cut), **options)


class ModelPipe(GPipe):
    """What `pipeline` returns. Its modules, weights and mode are the model's own, not copies."""

    def __init__(
        self, model: Any, example: Any, request: Request, *, devices: Any = None, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self._cut_model = CutModel(model, self._whole(example), request, devices)
        vars(self).update(devices=self._cut_model.devices, balance=self._cut_model.balance)
        torch_internals.share_tables(model, self)

    def _take_model(self, module: Any, balance: Any, devices: Any) -> None:
        vars(self)["_model"] = module  # not a submodule, or every name would have a prefix

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return what the model would. Autograd orders the backward pass."""
        output = super().forward(args, kwargs)
        for module, name in self._cut_model.kept_by_blocks:
            forbid_training_on(module, name)
        return output

    def _prepare(self, inputs: Any) -> Any:
        try:
            return super()._prepare(inputs)
        except (TypeError, ValueError) as error:
            raise with_argument_names(error, self._model) from None

    def _inputs(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return as_arguments(self._model, x)

    def _whole(self, x: Any) -> Batch:
        try:
            return Batch.of_inputs(self._inputs(x))
        except (TypeError, ValueError) as error:
            raise with_argument_names(error, self._model) from None

    def _call(self, x: Any) -> Any:
        args, kwargs = self._inputs(x)
        return self(*args, **kwargs)

    def _partition(self, batch: Batch, sizes: list[int]) -> Partition:
        return self._cut_model.partition(batch, sizes)

    def _cut(self, x: Any = None) -> Cut:
        return self._cut_model.summary(None if x is None else self._whole(x))

    def _recut(self, stages: int, x: Any, **options: Any) -> GPipe:
        request = self._cut_model.request if stages == len(self.devices) else stages
        own = {setting.name: getattr(self, setting.name) for setting in fields(Settings)}
        return ModelPipe(self._model, x, request, **own | options)

    # ---- It reads like the model

    def __getattr__(self, name: str) -> Any:
        """What the pipeline itself lacks is the model's: `pipe.config`, `pipe.generate`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or self._model is None:
                raise
            return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(self._model, name):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)

    @property
    def partitions(self) -> Stages:
        """The stages. Each holds its blocks, under the model's names."""
        return self._cut_model.stages

    def __iter__(self) -> Iterator[nn.Module]:
        return (block for stage in self.partitions for block in stage.children())

    @property
    def training(self) -> bool:
        """The model's mode."""
        return self._model is None or self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if self._model is not None:
            self._model.training = mode

    def train(self, mode: bool = True) -> Self:
        """Set the model's mode, in the model's own way."""
        self._model.train(mode)
        return self

    def eval(self) -> Self:
        """The model's."""
        self._model.eval()
        return self

    def parameters(self, *args: Any, **kwargs: Any) -> Iterator[nn.Parameter]:
        """The model's."""
        return self._model.parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's."""
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load into the model."""
        return self._model.load_state_dict(*args, **kwargs)
