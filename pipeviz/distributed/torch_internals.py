"""Every private torch name that `pipeviz.distributed` uses.

PyTorch offers no public way to watch a schedule, or to run an order of one's own.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, schedules
from torch.nn.utils import parametrize

from pipeviz.engine.graph.backward import Backward
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.torch_internals import leaf_edge
from pipeviz.schedules.schedule import Schedule

# A schedule's methods that run one whole step, and one micro-batch's loss.
STEP = "_step_microbatches"
LOSS = "_maybe_compute_loss"


def stages_of(schedule: Any) -> list[Any]:
    """The stages that one of PyTorch's schedules holds on this rank."""
    if isinstance(schedule, schedules.PipelineScheduleSingle):
        return [schedule._stage]
    return list(schedule._stages)


def microbatches_of(schedule: Any) -> int:
    """How many micro-batches one of PyTorch's schedules splits a batch into."""
    return schedule._n_microbatches


def original_error(error: BaseException) -> BaseException:
    """The error of a layer, which a stage wraps in a RuntimeError with a dump of its arguments."""
    wrapped = type(error) is RuntimeError and "failed to run" in str(error).lower()
    return error.__cause__ if wrapped and error.__cause__ else error


def greet_only_other_ranks(stage: Any) -> None:
    """torch 2.11 opens with a message to each neighbour, and gloo refuses one to its own rank."""
    if greetings := getattr(stage, "_get_init_p2p_neighbors_ops", None):
        stage._get_init_p2p_neighbors_ops = lambda: [
            message for message in greetings() if message.group_peer != stage.group_rank
        ]


def blank_parametrized(kind: type[torch.nn.Module], names: Sequence[str]) -> torch.nn.Module:
    """A module with no state yet, whose class computes these tensors by parametrizations."""
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


class SplittingStage(PipelineStage):
    """Tells its module the micro-batch, and does backward without losing or inventing a gradient.

    PyTorch's own W leaves out every weight that does not sit beside a path from the stage's input.
    After a frozen stage, that is all of them.

    The runtime cannot send None, so an input that went unused gets zeros. But zeros are a gradient:
    an optimizer acts on them, and a square root makes them NaN. So the last tensor at each boundary
    is a *receipt*, whose "gradient" says which of the others are real.
    """

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.microbatch = fwd_chunk_id  # type: ignore[assignment]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> Any:
        # The stage keeps the second thing that I returns, and hands it to W as "param_groups".
        if backward_type == "weight":
            backward = bwd_kwargs["param_groups"]
            _accumulate(backward.weights, backward.of_weights())
            return (), None
        outputs, inputs = tensors_in(bwd_kwargs["stage_output"]), bwd_kwargs["input_values"][:-1]
        if self.is_last:
            arrived = [(outputs[0], torch.ones_like(outputs[0]))]
        else:
            *seeds, receipt = bwd_kwargs["output_grads"]
            arrived = list(compress(zip(outputs[:-1], seeds, strict=True), receipt.tolist()))
        wanted = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
        backward = Backward(
            [(leaf_edge(output), seed) for output, seed in arrived if output.requires_grad],
            [leaf_edge(inputs[at]) for at in wanted],
        )
        if backward_type == "input":
            of_inputs = backward.of_inputs()
        else:
            of_inputs, of_weights = backward.full()
            _accumulate(backward.weights, of_weights)
        # The stage before expects a gradient for every buffer, in one block of memory.
        gradients: list[Gradient] = [None] * len(inputs)
        receipt = blank_receipt(inputs, self.device).detach()
        for at, found in zip(wanted, of_inputs, strict=True):
            gradients[at] = torch.zeros_like(inputs[at]) if found is None else found.contiguous()
            receipt[at] = found is not None
        return (*gradients, receipt), backward


def blank_receipt(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """What a `SplittingStage`'s module must put after the tensors that it hands on."""
    return torch.zeros(len(tensors), dtype=torch.float32, device=device, requires_grad=True)


def handed_on(stage: Any, output: Any) -> Sequence[torch.Tensor]:
    """The tensors that a stage's layers gave."""
    has_receipt = isinstance(stage, SplittingStage) and not stage.is_last
    return tensors_in(output)[:-1] if has_receipt else tensors_in(output)


def _accumulate(weights: Sequence[torch.Tensor], gradients: Sequence[Gradient]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            weight.grad = gradient.clone() if weight.grad is None else weight.grad + gradient


class ScheduleFromRows(schedules._PipelineScheduleRuntime):
    """PyTorch's runtime, following the rows of a `Schedule`.

    The runtime files the last stage's losses and outputs in order of arrival, and finds them again
    by micro-batch. Rows may run forwards in any order, so the overrides translate between the two.
    """

    def __init__(self, schedule: Schedule, stages: Sequence[Any], **options: Any) -> None:
        super().__init__(list(stages), schedule.microbatches, **options)
        for stage in stages:
            greet_only_other_ranks(stage)
        self.name = schedule.name
        self.pipeline_order = {
            rank: [schedules._Action.from_str(str(action)) for action in row]
            for rank, row in enumerate(schedule.rows)
        }
        self._prepare_schedule_with_comms(self.pipeline_order)
        actions = (action for row in schedule.rows for action in row)
        self._unchecked = {(stage, at) for stage, kind, at in actions if kind == "I" and stage > 0}
        last_forwards = [
            action.microbatch
            for action in schedule.rows[schedule.rank_of_stage[-1]]
            if (action.stage, action.kind) == (schedule.stages - 1, "F")
        ]
        self._arrival = sorted(range(len(last_forwards)), key=last_forwards.__getitem__)

    def _maybe_get_loss(self, stage: Any, mb_index: int) -> Any:
        loss = super()._maybe_get_loss(stage, self._arrival[mb_index]) if stage.is_last else None
        # The runtime asks this just before every backward, which is the moment to look.
        if (stage.stage_index, mb_index) in self._unchecked and stage.has_backward:
            self._unchecked.remove((stage.stage_index, mb_index))
            _check_torch_can_split(stage, mb_index, loss)
        return loss

    def _update_losses(self, stages: Any, losses: list[Any] | None) -> None:
        if self._internal_losses:
            self._internal_losses[:] = [self._internal_losses[at] for at in self._arrival]
        super()._update_losses(stages, losses)

    def _merge_outputs(self, output_chunks: list[Any]) -> Any:
        return super()._merge_outputs([output_chunks[at] for at in self._arrival])


def _forward_of(stage: Any, microbatch: int) -> tuple[Any, Any]:
    """What a stage gave and took for a micro-batch. Newer versions keep it in another place."""
    if hasattr(stage, "fwd_cache"):
        return stage.fwd_cache[microbatch]
    state = stage._forward_chunk_states[microbatch]
    return state.live_outputs, state.input_values


def _check_torch_can_split(stage: Any, microbatch: int, loss: torch.Tensor | None) -> None:
    """Raise a ValueError where PyTorch's own W would silently leave weights out."""
    if isinstance(stage, SplittingStage) or stage.dw_builder:
        return
    outputs, inputs = map(tensors_in, _forward_of(stage, microbatch))
    entrances = {leaf_edge(tensor).node for tensor in inputs if tensor.requires_grad}
    for output in outputs if loss is None else [loss]:
        if output.requires_grad and entrances.isdisjoint(walk([leaf_edge(output).node])):
            raise ValueError(
                f"an output of stage {stage.stage_index} depends on its weights, but on no input "
                "that needs a gradient (as after a frozen stage). PyTorch's I and W would give "
                "those weights no gradient: use B for this stage"
            )
