"""The sizes of the models."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.width // self.heads

    def cut(self, layers: int) -> "Shape":
        """Shrinks the vocabulary with the depth, so that the last projection keeps its share of the time."""
        return replace(self, layers=layers, vocabulary=self.vocabulary // self.layers * layers)


SHAPES = {
    "llama-3-8b": Shape(layers=32, width=4096, feed=14336, heads=32, kv_heads=8, vocabulary=128256),
    "llama-3.2-1b": Shape(layers=16, width=2048, feed=8192, heads=32, kv_heads=8, vocabulary=128256),
    "tiny": Shape(layers=2, width=128, feed=256, heads=8, kv_heads=4, vocabulary=256),
}


@dataclass(frozen=True)
class Work:
    """What every contender's ranks are given."""

    shape: Shape
    device: str
    datatype: str
    prompt: int
    sequences: int = 1
    steps: int = 0
