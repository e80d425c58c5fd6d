"""What cannot be cut gets an error that shows the model's own line, and a way out."""

import inspect
import linecache
import traceback
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

OTHER_DIMENSION = "If the batch is not the first dimension, pass pipeviz.Chunk(tensor, dim)."
_IN_A_MODULE = (
    "Move that code into a small nn.Module of its own. Such a block stays whole, and is called for "
    "real on every micro-batch."
)


class Line(NamedTuple):
    """A line of the model's source, for an error to name."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}, in {self.function}\n    {text}'

    @classmethod
    def of(cls, frame: FrameType, number: int) -> "Line":
        return cls(frame.f_code.co_filename, number, frame.f_code.co_name)


class CannotCut(ValueError):
    """The model does something that a pipeline cannot repeat."""

    def __init__(self, problem: str, line: Line | None = None, way_out: str = _IN_A_MODULE) -> None:
        super().__init__(f"{problem}:\n  {line}\n{way_out}" if line else problem)


def first_line_of(module: nn.Module) -> Line:
    """Where a module's forward begins."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None:
        return Line("<unknown>", 0, f"{type(module).__name__}.forward")
    return Line(code.co_filename, code.co_firstlineno, code.co_name)


def is_models_code(frame: FrameType) -> bool:
    """Whether a frame is neither torch's nor ours."""
    module = f"{frame.f_globals.get('__name__')}."
    return not module.startswith(("torch.", "pipeviz.engine.", "pipeviz.planning.", "contextlib."))


def line_of_error(error: BaseException) -> Line | None:
    """The innermost line of the model that an error came through."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_models_code(each[0])]
    return Line.of(*frames[-1]) if frames else None


def refusing_gradient(error: CannotCut, tensor: Tensor) -> Tensor:
    """A copy whose backward raises. It does no harm as a metric, which the loss leaves alone."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise CannotCut(str(error))

    if tensor.requires_grad:
        (tensor := tensor.clone()).register_hook(refuse)
    return tensor
