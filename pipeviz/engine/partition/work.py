"""Counts an operator's work: the floating-point operations of the matrix products in it.

A fused kernel counts as the products that it stands for, and all else as nothing, so the count does
not depend on which kernels a machine has.
"""

import math
from collections.abc import Sequence
from typing import Any

from pipeviz.engine.nested import tensors_in

# Where the two factors of a matrix product stand among an operator's arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def work_of(name: str, args: Sequence[Any], output: Any) -> int:
    """The work of one of torch's own operators, such as "addmm"."""
    # A product's backward is a product of the same size for each factor that needs a gradient.
    if name == "convolution_backward":
        gradient, data, weight, wanted = *args[:3], args[-1]
        return sum(wanted[:2]) * work_of("convolution", (data, weight, *args[3:]), gradient)
    if name.startswith("_scaled_dot_product") and name.endswith("backward"):
        return 2 * work_of("_scaled_dot_product", args[1:], None)
    if name == "mkldnn_rnn_layer_backward":
        return 2 * work_of("mkldnn_rnn_layer", args, None)
    if name == "_grouped_mm" and args[0].dim() == args[1].dim() == 2:  # the groups share the sum
        return 2 * math.prod(args[0].shape) * args[1].shape[-1]
    if name in _PRODUCTS:
        return 2 * math.prod(output.shape) * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        data, weight, is_transposed = args[0], args[1], args[6]
        one_per_filter = data if is_transposed else output
        return 2 * math.prod(one_per_filter.shape) * math.prod(weight.shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = tensors_in(args[1] if name == "_cudnn_rnn" else args[1:3])
        in_matrices = sum(each.numel() for each in weights if each.dim() == 2)
        return 2 * math.prod(args[0].shape[:-1]) * in_matrices
    return 0
