"""Small models to experiment on, each with a made-up task that it can learn.

    model    batch           loss            what it tries a pipeline with
    mlp      mlp_batch       mse_loss        nothing: equal layers
    unet     unet_batch      mse_loss        skips that cross stages
    UNet     unet_batch      mse_loss        skips too, in an ordinary class for `pv.pipeline`
    resnet   resnet_batch    cross_entropy   in-place ReLU, BatchNorm
    gpt      gpt_batch       gpt_loss        token ids, a travelling mask, dropout, tied weights

All but `UNet` are Sequentials. Weights come from torch's global generator. A batch depends on
its `seed` alone.
"""

from collections import OrderedDict
from collections.abc import Generator, Iterator, Sized
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeviz.engine.skip import Namespace, pop, skippable, stash

# The target of a position that the loss leaves out; it is cross_entropy's default.
PADDING = -100


def even_balance(model: Sized, stages: int) -> list[int]:
    """Deal a model's layers out to the stages as evenly as they go."""
    size, larger = divmod(len(model), stages)
    return [size + 1] * larger + [size] * (stages - larger)


@contextmanager
def seeded() -> Iterator[None]:
    """The same random numbers each time, and the caller's left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


# ---- MLP


def mlp(layers: int = 8, width: int = 32) -> nn.Sequential:
    """`layers` equal layers, each a Linear and a Tanh, from `width` numbers to `width` numbers."""
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def mlp_batch(rows: int = 32, width: int = 32, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Random rows, and as targets the same rows reversed and squashed."""
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return x, x.flip(1).tanh()


# ---- U-Net


@skippable(stash=["features"])
class Down(nn.Module):
    """Convolve, put the result aside, and halve the picture."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Generator[Any, Any, Tensor]:
        x = self.conv(x).relu()
        yield stash("features", x)
        return functional.avg_pool2d(x, 2)


@skippable(pop=["features"])
class Up(nn.Module):
    """Double the picture, and convolve it together with what its `Down` put aside."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs + outputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Generator[Any, Any, Tensor]:
        skip = yield pop("features")
        x = functional.interpolate(x, scale_factor=2)
        return self.conv(torch.cat([x, skip], dim=1)).relu()


def unet(depth: int = 2, channels: int = 8) -> nn.Sequential:
    """2 × `depth` + 2 layers: down1, down2, ..., middle, ..., up2, up1 and head."""
    widths = [1, *(channels * 2**level for level in range(depth + 1))]
    downs, ups = [], []
    for level in range(1, depth + 1):
        # Every level calls its skip "features"; a namespace keeps each pair apart.
        pair = Namespace()
        down: Any = Down(widths[level - 1], widths[level])
        up: Any = Up(widths[level + 1], widths[level])
        downs.append((f"down{level}", down.isolate(pair)))
        ups.append((f"up{level}", up.isolate(pair)))
    middle = nn.Sequential(nn.Conv2d(widths[-2], widths[-1], 3, padding=1), nn.ReLU())
    head = nn.Conv2d(channels, 1, 1)
    return nn.Sequential(OrderedDict([*downs, ("middle", middle), *ups[::-1], ("head", head)]))


class Conv(nn.Module):
    """A convolution that keeps the picture's size, and a ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).relu()


class UNet(nn.Module):
    """A U-Net, written with no thought of a pipeline: its skips are a list."""

    def __init__(self, depth: int = 2, channels: int = 8) -> None:
        super().__init__()
        widths = [channels * 2**level for level in range(depth + 1)]
        self.downs = nn.ModuleList(Conv(a, b) for a, b in pairwise([1, *widths[:-1]]))
        self.middle = Conv(widths[-2], widths[-1])
        self.ups = nn.ModuleList(Conv(a, b) for a, b in pairwise(reversed(widths)))
        self.head = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = functional.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up in self.ups:
            x = functional.interpolate(up(x), scale_factor=2) + skips.pop()
        return self.head(x)


def unet_batch(rows: int = 16, size: int = 16, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Noisy pictures of a disc, and the clean ones. `size` must divide by 2 ** depth."""
    generator = torch.Generator().manual_seed(seed)
    across, down, radius = torch.rand(3, rows, 1, 1, 1, generator=generator)
    steps = torch.linspace(0, 1, size)
    clean = (torch.hypot(steps - across, steps[:, None] - down) < 0.2 + radius / 4).float()
    return clean + 0.3 * torch.randn(clean.shape, generator=generator), clean


# ---- Residual network


class Residual(nn.Module):
    """Two convolutions with BatchNorm, added to their input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def resnet(blocks: int = 3, channels: int = 8, classes: int = 4) -> nn.Sequential:
    """2 × `blocks` + 6 layers. Each ReLU is a layer of its own, so a stage can begin with one."""
    layers: list[nn.Module] = [
        nn.Conv2d(3, channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    ]
    for _ in range(blocks):
        layers += [Residual(channels), nn.ReLU(inplace=True)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


def resnet_batch(
    rows: int = 16, size: int = 8, classes: int = 4, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Noisy pictures, each tinted in the colour of its class, and the classes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    hues = 2 * torch.pi * (labels[:, None] / classes + torch.arange(3) / 3)
    noise = torch.randn(rows, 3, size, size, generator=generator)
    return noise + hues.cos()[:, :, None, None], labels


# ---- GPT

# What goes from layer to layer: token ids or activations, and a mask that is False on padding.
Masked = tuple[Tensor, Tensor]


class Embed(nn.Module):
    """Turns token ids into activations."""

    def __init__(self, vocabulary: int, width: int, context: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=width**-0.5)

    def forward(self, batch: Masked) -> Masked:
        ids, mask = batch
        return self.dropout(self.tokens(ids) + self.positions.weight[: ids.shape[1]]), mask


class Block(nn.Module):
    """Causal self-attention, then a feed-forward network."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, batch: Masked) -> Masked:
        x, mask = batch
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        visible = mask[:, None, None, :].expand(-1, 1, x.shape[1], -1).tril()
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x), mask


class Head(nn.Module):
    """Turns activations into logits, and drops the mask."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, vocabulary, bias=False)

    def forward(self, batch: Masked) -> Tensor:
        return self.logits(self.norm(batch[0]))


def gpt(
    blocks: int = 4,
    width: int = 32,
    heads: int = 2,
    vocabulary: int = 32,
    context: int = 16,
    *,
    dropout: float = 0.0,
    tied: bool = False,
) -> nn.Sequential:
    """`blocks` + 2 layers, from the pair (ids, mask) to logits. `tied` shares the embeddings."""
    embed, head = Embed(vocabulary, width, context, dropout), Head(width, vocabulary)
    if tied:
        head.logits.weight = embed.tokens.weight
    middle = [(f"block{number}", Block(width, heads, dropout)) for number in range(blocks)]
    return nn.Sequential(OrderedDict([("embed", embed), *middle, ("head", head)]))


def gpt_batch(
    rows: int = 16, context: int = 16, vocabulary: int = 32, seed: int = 0
) -> tuple[Masked, Tensor]:
    """((ids, mask), next ids): rows of unequal length that count upwards in ones or twos."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.randint(vocabulary, (rows, 1), generator=generator)
    stride = torch.randint(1, 3, (rows, 1), generator=generator)
    lengths = torch.randint(1, context + 1, (rows, 1), generator=generator)
    text = (first + stride * torch.arange(context + 1)) % vocabulary
    mask = torch.arange(context) < lengths
    return (text[:, :-1] * mask, mask), text[:, 1:].masked_fill(~mask, PADDING)


def gpt_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy, averaged within each row and then over rows, so that it splits exactly."""
    losses = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (losses.sum(1) / (targets != PADDING).sum(1)).mean()
