"""The side of a pipeline that is an `nn.Module`: it reads, saves and casts like its Sequential."""

import copy
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.compat.state_dict import accept_partition_keys
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.partition import sequential
from pipeviz.engine.partition.devices import Device, choose_devices, move_to_devices
from pipeviz.engine.partition.partition import Partition, Stages
from pipeviz.engine.partition.summary import summarise_layers
from pipeviz.engine.skip.layout import verify_skippables
from pipeviz.trace.cut import Cut


class PartitionedModule(nn.Module):
    """A model's layers as this module's own children, and the stages that they are grouped into."""

    balance: list[int]
    devices: list[torch.device]
    _spreads_tuples = False
    _model: Any = None  # the user's own, if it is more than its layers in order
    _sequential: Any = None  # the user's own, if its class changes how it runs

    def _take_model(
        self,
        module: nn.Sequential,
        balance: Iterable[int] | None,
        devices: Device | Iterable[Device] | None,
    ) -> None:
        sequential.check_sequential(module)
        self.balance = sequential.check_balance(balance, len(module))
        self.devices = choose_devices(devices, len(self.balance), module)
        verify_skippables(module)
        # As this module's own children, the layers have names that do not depend on the balance.
        torch_internals.children(self).update(torch_internals.children(module))
        torch_internals.share_own_tensors(module, self)
        self.training = module.training
        self.register_load_state_dict_pre_hook(accept_partition_keys)
        move_to_devices(self.partitions, self.devices)
        sequential.note_origin(self, module)
        if sequential.overrides(module, "train", "eval", "parameters", "__call__", "__iter__"):
            vars(self)["_sequential"] = module  # not a submodule

    def _inputs(self, x: Any) -> Any:
        """What the first stage takes, when `step` or `verify` is given `x`."""
        return (x,)

    def _partition(self, batch: Batch, sizes: list[int]) -> Partition:
        """The stages and skips for one call. A Sequential has the same for every batch."""
        if change := sequential.change_to_origin(self):
            warnings.warn(change, stacklevel=2)
        return sequential.partition_of(self.partitions, self.devices)

    def _call(self, x: Any) -> Any:
        """The pipeline's output, when `step` or `verify` is given `x`."""
        return self(x)

    def _cut(self, x: Any = None) -> Cut:
        """What `plot_model` draws."""
        partition = sequential.partition_of(self.partitions, self.devices)
        return summarise_layers(partition, None if x is None else Batch.of_inputs(self._inputs(x)))

    def _recut(self, stages: int, x: Any, **options: Any) -> Any:
        """Another pipeline on the same layers, with so many stages, for batches like `x`."""
        if stages > len(self):
            raise ValueError(f"{stages} stages need as many layers, but the model has {len(self)}")
        each, more = divmod(len(self), stages)
        even = [each + (stage < more) for stage in range(stages)]
        pipe = copy.copy(self)
        vars(pipe).pop("_partitions", None)
        vars(pipe).update(options, balance=self.balance if len(self.balance) == stages else even)
        pipe.devices = choose_devices(options.get("devices", self.devices[0]), stages, self)
        move_to_devices(pipe.partitions, pipe.devices)
        return pipe

    def _check_can_step(self) -> None:
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "step computes gradients, which are switched off; call pipe(x) instead"
            )
        is_ours = type(self).forward.__module__.startswith("pipeviz.engine.")
        if torch_internals.has_call_hooks(self) or not is_ours:
            raise TypeError(
                "this pipeline has hooks or a forward of its own, and step would skip them. Move "
                "that code into a layer or into loss_fn, or call pipe(x) and backward()."
            )

    # ---- It reads like the Sequential

    @property
    def partitions(self) -> Stages:
        """The stages, which hold the original layers."""
        layers = torch_internals.children(self)
        # Kept out of the module tree, and rebuilt if a layer was replaced.
        known = vars(self).get("_partitions")
        layout = list(layers.items()), list(self.balance)
        if known is None or known[0] != layout:
            balance = sequential.check_balance(self.balance, len(layers))
            known = layout, sequential.split(layers, balance, spread_tuples=self._spreads_tuples)
            vars(self)["_partitions"] = known
        for stage in known[1]:
            stage.training = self.training
        return known[1]

    def train(self, mode: bool = True) -> Self:
        """Set the layers' mode, in the Sequential's own way if it has one."""
        super().train(mode)
        if self._sequential is not None:
            self._sequential.train(mode)
        elif (origin := sequential.origin_of(self)) is not None:
            origin.training = mode  # a hook or a loss may read it there
        return self

    def eval(self) -> Self:
        """`train(False)`, or the Sequential's own way."""
        if self._sequential is None:
            return self.train(False)
        super().train(False)
        self._sequential.eval()
        return self

    def parameters(self, *args: Any, **kwargs: Any) -> Iterator[nn.Parameter]:
        """The layers' weights, or those that the Sequential's own method picks."""
        if self._sequential is not None and sequential.overrides(self._sequential, "parameters"):
            return self._sequential.parameters(*args, **kwargs)
        return super().parameters(*args, **kwargs)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(torch_internals.children(self).values())

    def __getitem__(self, index: int | slice) -> nn.Module:
        layers = list(iter(self))
        if isinstance(index, slice):
            return nn.Sequential(*layers[index])
        if not -len(layers) <= operator.index(index) < len(layers):
            raise IndexError(f"layer {index} is out of range: the model has {len(layers)} layers")
        return layers[index]

    def extra_repr(self) -> str:
        """The settings, for `print(pipe)`."""
        devices = [str(device) for device in self.devices]
        balance, chunks, checkpoint = self.balance, self.chunks, self.checkpoint
        return f"{balance=}, {devices=}, {chunks=}, {checkpoint=}"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from pipeviz.live.model import plot_model  # the views load when a notebook asks for them

        return plot_model(self)._repr_mimebundle_(**options)

    # ---- Each stage stays on its device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Cast the layers to another dtype. Moving them is a TypeError."""
        given = (*args[:1], kwargs.get("device"), kwargs.get("tensor"))
        if any(isinstance(each, torch.device | str | int | Tensor) for each in given):
            _refuse_move()
        return super().to(*args, **kwargs)

    def cuda(self, device: Any = None) -> NoReturn:
        """A TypeError: choose devices with `devices=`."""
        _refuse_move()

    def cpu(self) -> NoReturn:
        """A TypeError: choose devices with `devices=`."""
        _refuse_move()


def _refuse_move() -> NoReturn:
    raise TypeError("a pipeline places its own stages: build it with devices= instead of moving it")
