"""1F1B on two threads with no engine at all: about the least that `step` could take."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from pipeviz.engine.graph.walk import leaf_of, walk


def with_empty_hooks(output: Tensor) -> Tensor:
    """The least that it takes to hear each node run."""
    for node in walk([output.grad_fn]):
        if leaf_of(node) is None:
            node.register_hook(lambda given, received: None)
    return output


def bare_1f1b(
    model: nn.Sequential,
    x: Tensor,
    chunks: int,
    after_forward: Callable[[Tensor], Tensor] = lambda output: output,
) -> None:
    first, second = model[: len(model) // 2], model[len(model) // 2 :]
    microbatches, cores = x.chunk(chunks), torch.get_num_threads()
    activations: SimpleQueue[Tensor] = SimpleQueue()
    gradients: SimpleQueue[Tensor | None] = SimpleQueue()

    def take_half_the_cores() -> None:
        torch.get_num_threads()  # the first call in a thread resets its count
        torch.set_num_threads(max(1, cores // 2))

    def first_stage() -> None:
        waiting = []
        for microbatch in microbatches:
            waiting.append(after_forward(first(microbatch)))
            activations.put(waiting[-1].detach())
            if len(waiting) == 2:
                waiting.pop(0).backward(gradients.get())
        waiting.pop().backward(gradients.get())

    def second_stage() -> None:
        for target in microbatches:
            received = activations.get().requires_grad_()
            (mse_loss(after_forward(second(received)), target) / chunks).backward()
            gradients.put(received.grad)

    model.zero_grad()
    with ThreadPoolExecutor(2, initializer=take_half_the_cores) as pool:
        for job in [pool.submit(first_stage), pool.submit(second_stage)]:
            job.result()
    torch.set_num_threads(cores)
