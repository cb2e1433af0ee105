from dataclasses import dataclass
from typing import Literal, get_args

from shoal import Error

Compression = Literal["off", "fp8", "int8", "int6", "int4", "auto"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The `pg_options` of a Shoal group. All its ranks must pass the same, and the environment's settings win."""

    compression: Compression | None = None
    """How large float messages travel, as in SHOAL_LOW_PRECISION."""

    compression_min_bytes: int | None = None
    """The size from which they are compressed, as in SHOAL_LOW_PRECISION_MIN_BYTES."""

    def __post_init__(self) -> None:
        if self.compression not in (None, *get_args(Compression)):
            raise Error(f"compression is {self.compression!r}; use one of {', '.join(get_args(Compression))}")
        least = self.compression_min_bytes
        if least is not None and (type(least) is not int or least < 0):
            raise Error(f"compression_min_bytes is {least!r}; use a whole number from 0 up, as an int")

    def _settings(self) -> list[str]:
        values = {"SHOAL_LOW_PRECISION": self.compression, "SHOAL_LOW_PRECISION_MIN_BYTES": self.compression_min_bytes}
        return [f"{name}={value}" for name, value in values.items() if value is not None]
