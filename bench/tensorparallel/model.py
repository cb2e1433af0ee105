"""One rank's part of a Llama-like transformer with random weights, split as in Megatron-LM."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from shapes import Shape
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

ROTARY_BASE = 500_000
EPSILON = 1e-5
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after PyTorch 2.11


@dataclass
class Layer:
    attention_in: Tensor
    attention_out: Tensor
    feed_in: Tensor
    feed_out: Tensor
    cache: Tensor  # keys or values, sequence, head, position, element


class Model:
    """Weights depend only on the shape and the device, so any number of ranks computes the same function."""

    def __init__(self, shape: Shape, sequences: int, positions: int, dtype: torch.dtype):
        self.shape, self.dtype = shape, dtype
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.group: dist.ProcessGroup | None = None  # for the all-reduces
        # A contender may replace these two. The second returns the normalised rows and the new residual.
        self.multiply: Callable[[Tensor, Tensor], Tensor] = F.linear
        self.sum_and_norm: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self.sum_then_norm
        self.heads, self.kv_heads = shape.heads // self.ranks, shape.kv_heads // self.ranks
        torch.manual_seed(0)
        self.embedding = torch.randn(shape.vocabulary, shape.width, dtype=dtype)
        self.head = self._rows(shape.vocabulary)
        self.layers = [self._layer(sequences, positions) for _ in range(shape.layers)]
        self.gain = torch.ones(shape.width, dtype=dtype)
        self.positions = torch.arange(positions)
        angles = torch.outer(self.positions, ROTARY_BASE ** -(torch.arange(0, shape.head, 2) / shape.head))[:, None]
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)

    def _part(self, rows: int, columns: int, axis: int, scale: float) -> Tensor:
        whole = torch.randn(rows, columns, dtype=self.dtype)
        return (whole.chunk(self.ranks, axis)[self.rank] * scale).contiguous()

    def _rows(self, *counts: int) -> Tensor:
        """Returns this rank's outputs of several projections, as one matrix."""
        return torch.cat([self._part(count, self.shape.width, 0, self.shape.width**-0.5) for count in counts])

    def _columns(self, count: int) -> Tensor:
        """Returns this rank's inputs of a projection, scaled so that the residual does not grow with depth."""
        return self._part(self.shape.width, count, 1, (2 * self.shape.layers * count) ** -0.5)

    def _layer(self, sequences: int, positions: int) -> Layer:
        shape = self.shape
        return Layer(
            attention_in=self._rows(shape.width, shape.kv_heads * shape.head, shape.kv_heads * shape.head),
            attention_out=self._columns(shape.width),
            feed_in=self._rows(shape.feed, shape.feed),
            feed_out=self._columns(shape.feed),
            cache=torch.zeros(2, sequences, self.kv_heads, positions, shape.head, dtype=self.dtype),
        )

    def _norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain, EPSILON)

    def _project(self, layer: Layer, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values, each by token, head and element."""
        heads = self.multiply(x, layer.attention_in).view(len(x), -1, self.shape.head)
        turning, values = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
        turned = torch.addcmul(turning * cos, turning.roll(self.shape.head // 2, -1), sin)
        return turned[:, : self.heads], turned[:, self.heads :], values

    def summed(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, group=self.group)
        return part

    def sum_then_norm(self, part: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + self.summed(part)
        return self._norm(residual), residual

    def _finish(self, layer: Layer, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        part = self.multiply(attended.reshape(len(residual), -1), layer.attention_out)
        x, residual = self.sum_and_norm(part, residual)
        gate, up = self.multiply(x, layer.feed_in).chunk(2, -1)
        return self.sum_and_norm(self.multiply(F.silu(gate) * up, layer.feed_out), residual)

    def _logits(self, x: Tensor) -> Tensor:
        part = self.multiply(x, self.head)
        parts = part.new_empty(self.ranks, *part.shape)
        all_gather(parts.flatten(0, 1), part)
        return parts.transpose(0, 1).flatten(1)

    def prefill(self, prompt: Tensor) -> Tensor:
        """Fills the first sequence's cache, and returns the logits that follow its prompt."""
        residual, length = self.embedding[prompt], len(prompt)
        x = self._norm(residual)
        # cuDNN's attention would first spend seconds compiling.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            for layer in self.layers:
                q, k, v = (t.transpose(0, 1) for t in self._project(layer, x, self.cos[:length], self.sin[:length]))
                layer.cache[0, 0, :, :length], layer.cache[1, 0, :, :length] = k, v
                attended = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
                x, residual = self._finish(layer, attended[0].transpose(0, 1), residual)
        return self._logits(x[-1:])

    def share_prompt(self) -> None:
        """Gives every sequence the first one's cache."""
        for layer in self.layers:
            layer.cache[:, 1:] = layer.cache[:, :1]

    def decode(self, tokens: Tensor, position: Tensor) -> Tensor:
        """Adds a token to each of the first sequences. The host reads nothing, so this can be captured."""
        residual, cos, sin = self.embedding[tokens], self.cos[position], self.sin[position]
        x = self._norm(residual)
        mask = x.new_zeros(len(self.positions)).masked_fill(self.positions > position, -torch.inf)
        for layer in self.layers:
            q, k, v = self._project(layer, x, cos, sin)
            cache = layer.cache[:, : len(x)]
            cache.index_copy_(3, position, torch.stack([k, v])[:, :, :, None])
            keys, values = cache[0].flatten(0, 1), cache[1].flatten(0, 1)
            scores = torch.baddbmm(
                mask, q.reshape(len(keys), -1, self.shape.head), keys.mT, alpha=self.shape.head**-0.5
            )
            x, residual = self._finish(layer, scores.softmax(-1) @ values, residual)
        return self._logits(x)
