"""Describes a cut as plain data, for `pv.plot_model`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import fill, leaves, map_tensors, tensors_in
from pipeviz.engine.partition.partition import Arguments, Partition
from pipeviz.engine.partition.watching.operators import Activity, OperatorLog, leaving_no_mark
from pipeviz.engine.partition.watching.programs import Program
from pipeviz.engine.skip.store import use_store
from pipeviz.trace.cut import Block, Crossing, Cut

# A block's name, the module, its stage and its work.
_Call = tuple[str, nn.Module, int, int | None]


def summarise_programs(
    model: nn.Module, programs: Sequence[Program], devices: Sequence[torch.device], rows: int
) -> Cut:
    """The cut of a watched model, from the whole batch's programs."""
    calls: list[_Call] = []
    crossings, weights = [], []
    for stage, program in enumerate(programs):
        values, work = program.tape.values, program.tape.work_of_blocks()
        calls += [(e.module, model.get_submodule(e.module), stage, work[e]) for e in program.blocks]
        if stage + 1 < len(programs):
            lane = (values[number] for number in program.gives)
            crossings += [Crossing(each.name, stage, stage + 1, False, each.bytes) for each in lane]
        crossings += [
            Crossing(key.name, *route, True, values[number].bytes)
            for number, key, route in program.stashes
        ]
        constants = (program.tape.constants[number] for number in program.constants)
        weights.append([each for each in constants if isinstance(each, nn.Parameter)])
    return _cut(type(model).__name__, devices, calls, crossings, weights, rows)


def summarise_layers(partition: Partition, batch: Batch | None) -> Cut:
    """The cut of a Sequential. With a batch, it runs once to be measured, and leaves no mark."""
    work, lanes, skips = _measure(partition, batch) if batch else ({}, {}, {})
    calls: list[_Call] = []
    crossings = []
    for stage in range(len(partition)):
        layers = partition.layers(stage)
        calls += [(name, layer, stage, work.get(name)) for name, layer in layers.items()]
        if stage + 1 < len(partition):
            last = next(reversed(layers))
            lane = lanes.get(stage, {"": None}).items()
            crossings += [
                Crossing(last + path, stage, stage + 1, False, size) for path, size in lane
            ]
    crossings += [
        Crossing(key.name, *route, True, skips.get(key))
        for key, route in partition.routes.items()
        if route.source != route.destination
    ]
    rows = batch.rows if batch else None
    return _cut("Sequential", partition.devices, calls, crossings, [()] * len(partition), rows)


def _measure(
    partition: Partition, batch: Batch
) -> tuple[dict[str, int], dict[int, Any], dict[Any, int]]:
    """Each layer's work, the bytes in the main lane after each stage, and each skip's bytes."""
    activities: dict[str, Activity] = {}
    lanes, skip_bytes, log = {}, dict[Any, int](), OperatorLog()
    value = fill(batch.template, [tensor.detach().clone() for tensor in batch.tensors])
    returned: list[int] = []  # how many elements, by layer

    def before_layer(name: str, args: Arguments) -> Arguments:
        if len(returned) < len(activities):  # these arguments come from the layer before
            returned.append(_elements(args))
        log.activity = activities[name] = Activity()
        return args

    with leaving_no_mark(partition.stages, value), use_store({}) as skips, log:
        for stage, device in enumerate(partition.devices):
            value, moved = map_tensors(partial(_moved_to, device), (value, skips))
            skips.update(moved)
            value = partition.run(stage, 0, value, before_layer)
            returned.append(_elements(value))
            tensors = {path: it for path, it in leaves(value).items() if isinstance(it, Tensor)}
            lanes[stage] = {path: _bytes([tensor]) for path, tensor in tensors.items()}
            skip_bytes |= {key: _bytes(tensors_in(skip)) for key, skip in skips.items()}
    work = {name: it.work or n for (name, it), n in zip(activities.items(), returned, strict=True)}
    return work, lanes, skip_bytes


def _moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.detach().to(device)


def _elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(value))


def _cut(
    model: str,
    devices: Sequence[torch.device],
    calls: list[_Call],
    crossings: list[Crossing],
    glue_weights: Sequence[Iterable[Tensor]],
    rows: int | None,
) -> Cut:
    blocks, first_owner = [], dict[Tensor, str]()
    on_stage = [set(own) for own in glue_weights]
    for name, module, stage, work in calls:
        weights = [each for each in module.parameters() if not nn.parameter.is_lazy(each)]
        owners = [first_owner.setdefault(weight, name) for weight in weights]
        tied_to = next((owner for owner in owners if owner != name), None)
        count = sum(weight.numel() for weight in weights)
        kind = type(module).__name__
        blocks.append(Block(name, kind, stage, count, _bytes(weights), work, tied_to))
        on_stage[stage].update(weights)
    names = tuple(map(str, devices))
    return Cut(model, names, tuple(blocks), tuple(crossings), tuple(map(_bytes, on_stage)), rows)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
