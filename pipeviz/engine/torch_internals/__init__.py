"""Every private torch name that the engine uses, so that a new torch can break only this package.

Each function says which names it `needs`, and what it does without them. It has a test of its own
name in ``tests/engine/test_torch_internals.py``, where each name is also taken away in turn.
"""

# ruff: noqa: F403
from pipeviz.engine.torch_internals.autograd import *
from pipeviz.engine.torch_internals.modes import *
from pipeviz.engine.torch_internals.modules import *
from pipeviz.engine.torch_internals.probing import AccumulateGrad as AccumulateGrad
from pipeviz.engine.torch_internals.probing import UnsupportedTorch as UnsupportedTorch
from pipeviz.engine.torch_internals.randomness import *
from pipeviz.engine.torch_internals.tensors import *
