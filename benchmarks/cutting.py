"""What `pv.pipeline` costs: to make the cut, and on every step after it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn.functional import cross_entropy

import pipeviz as pv
from benchmarks.measuring import Figure, by_round, timings

OPTIONS: dict[str, Any] = {"devices": "cpu", "chunks": 4, "checkpoint": "never"}


class ByHand(nn.Module):
    """A decoder layer as a Sequential needs it: one tensor in, and one out."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer, self.rotary = layer, copy.deepcopy(rotary)

    def forward(self, hidden: Tensor) -> Any:
        positions = torch.arange(hidden.size(1))[None]
        return self.layer(hidden, position_embeddings=self.rotary(hidden, positions))


def next_token(logits: Tensor, ids: Tensor) -> Tensor:
    return cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def llama_steps() -> list[Callable[[], Tensor]]:
    """A step of a small Llama that `pv.pipeline` has cut, and of one that was cut by hand."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(1000, (16, 64))
    layers = (ByHand(layer, model.model.rotary_emb) for layer in model.model.layers)
    sequential = nn.Sequential(model.model.embed_tokens, *layers, model.model.norm, model.lm_head)

    def step(pipe: pv.GPipe, loss_fn: Callable[[Any, Tensor], Tensor]) -> Tensor:
        pipe.zero_grad()
        return pipe.step(ids, ids, loss_fn)

    watched = pv.pipeline(model, ids, cut=["model.layers.2"], **OPTIONS)
    ours = partial(step, watched, lambda output, target: next_token(output.logits, target))
    by_hand = partial(step, pv.GPipe(sequential, [3, 4], **OPTIONS), next_token)
    torch.testing.assert_close(ours(), by_hand())
    return [ours, by_hand]


def resnet_cuts() -> list[Callable[[], object]]:
    """ResNet-18 cut in the same four stages, by `pv.pipeline` and by PyTorch; and its forward."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], return_dict=False
    )
    model, images = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 224, 224)
    starts = [f"resnet.encoder.stages.{stage}" for stage in (1, 2, 3)]
    spec = dict.fromkeys(starts, pipelining.SplitPoint.BEGINNING)
    # PyTorch marks the model that it cuts, so each round needs a new one.
    copies = [copy.deepcopy(model) for _ in range(16)]
    return [
        lambda: pv.pipeline(model, images, cut=starts, devices="cpu"),
        lambda: pipelining.pipeline(copies.pop(), (images,), split_spec=spec),
        lambda: model(images),
    ]


def measure() -> Iterator[Figure]:
    steps = by_round(*timings(*llama_steps(), rounds=30))
    yield Figure("`step`, a small Llama cut by `pv.pipeline`", "one cut by hand", *steps, 1.05)
    ours, theirs, forward = timings(*resnet_cuts(), rounds=15, warm_up=1)
    work = "`pv.pipeline`, to cut ResNet-18"
    yield Figure(work, "`pipelining.pipeline`", *by_round(ours, theirs), 0.2)
    yield Figure(work, "one plain forward", *by_round(ours, forward))
