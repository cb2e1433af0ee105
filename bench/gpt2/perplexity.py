"""Runs GPT-2 tensor-parallel, and reports what compressing every all-reduce does to its perplexity."""

import argparse
import math
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Final

import shoal.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
LAYERS, HEADS, WIDTH, WINDOW = 12, 12, 768, 1024
MAX_TEXT_MIB = 16
FORMATS: Final = "fp8", "int8", "int6", "int4"

AllReduce = Callable[[torch.Tensor], torch.Tensor]


class Shard:
    """One rank's attention heads and share of each MLP. A layer takes two all-reduces."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
        for name, tensor in self.weights.items():
            if ".c_attn." in name:  # queries, keys and values lie side by side
                tensor = tensor.unflatten(-1, (3, WIDTH)).chunk(ranks, -1)[rank].flatten(-2)
            elif ".c_fc." in name:
                tensor = tensor.chunk(ranks, -1)[rank]
            elif name.endswith(".c_proj.weight"):
                tensor = tensor.chunk(ranks, 0)[rank]
            self.weights[name] = tensor.contiguous()

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(x, (WIDTH,), self.weights[name + ".weight"], self.weights[name + ".bias"])

    def expand(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.addmm(self.weights[name + ".bias"], x, self.weights[name + ".weight"])

    def project(self, x: torch.Tensor, name: str, all_reduce: AllReduce) -> torch.Tensor:
        return all_reduce(x @ self.weights[name + ".weight"]) + self.weights[name + ".bias"]

    def loss(self, tokens: torch.Tensor, all_reduce: AllReduce) -> float:
        """Returns the mean cross-entropy of each token after the first."""
        x = self.weights["wte.weight"][tokens[:-1]] + self.weights["wpe.weight"][: len(tokens) - 1]
        for layer in (f"h.{i}." for i in range(LAYERS)):
            mixed = self.expand(self.norm(x, layer + "ln_1"), layer + "attn.c_attn")
            queries, keys, values = mixed.view(1, len(x), 3, -1, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
            heads = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)[0]
            x = x + self.project(heads.transpose(0, 1).flatten(1), layer + "attn.c_proj", all_reduce)
            hidden = F.gelu(self.expand(self.norm(x, layer + "ln_2"), layer + "mlp.c_fc"), approximate="tanh")
            x = x + self.project(hidden, layer + "mlp.c_proj", all_reduce)
        own = slice(self.rank, None, self.ranks)
        logits = self.norm(x[own], "ln_f") @ self.weights["wte.weight"].T
        total = F.cross_entropy(logits, tokens[1:][own], reduction="sum")
        dist.all_reduce(total)
        return float(total) / len(x)


def through_shoal(options: shoal.torch.Options) -> AllReduce:
    group = dist.new_group(backend="shoal", pg_options=options)

    def all_reduce(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x, group=group)
        return x

    # No format holds 1 + 1/4096, so this shows whether the group does as it was told.
    probe = torch.full((WIDTH,), 1 + 2**-12)
    if torch.equal(all_reduce(probe.clone()), probe * dist.get_world_size()) != (options.compression == "off"):
        raise SystemExit(f"compression={options.compression} had no effect; unset SHOAL_LOW_PRECISION and its kin")
    return all_reduce


def bare_cast(x: torch.Tensor) -> torch.Tensor:
    """Rounds each term and the sum to E4M3 with no scale. It saturates, which is kinder than overflowing to NaN."""

    def cast(values: torch.Tensor) -> torch.Tensor:
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()

    terms = cast(x)
    dist.all_reduce(terms)
    return cast(terms)


def read_windows(path: Path | None, count: int) -> list[torch.Tensor]:
    """Returns windows that are spread evenly over the text."""
    try:
        if path is None:
            root = subprocess.check_output(["go", "env", "GOROOT"], text=True).strip()
            path = Path(root, "src/testdata/Isaac.Newton-Opticks.txt")
        if not path.is_file() or path.stat().st_size > MAX_TEXT_MIB << 20:
            raise OSError(f"{path} is not a regular file of at most {MAX_TEXT_MIB} MiB")
        paragraphs = path.read_text(encoding="utf-8").split("\n\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{error}; name a UTF-8 file with --text") from None
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = torch.tensor(tokenizer.encode(text).ids)
    stride = len(tokens) // max(count, 1)
    if count < 2 or stride <= WINDOW:
        raise SystemExit(
            f"give --windows from 2 up, and a text with {WINDOW + 1} tokens for each; it has {len(tokens)}"
        )
    return [tokens[i * stride :][: WINDOW + 1] for i in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Newton's Opticks, from Go's source tree")
    parser.add_argument("--windows", type=int, default=8, help=f"how many runs of {WINDOW} tokens to score")
    args = parser.parse_args()
    windows = read_windows(args.text, args.windows)

    torch.set_num_threads(1)
    dist.init_process_group("shoal", pg_options=shoal.torch.Options(compression="off"))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks == 1 or HEADS % ranks != 0:
        raise SystemExit("start 2, 3, 4, 6 or 12 ranks")
    shard = Shard(rank, ranks)
    methods = {
        "exact": through_shoal(shoal.torch.Options(compression="off")),
        **{name: through_shoal(shoal.torch.Options(compression=name, compression_min_bytes=0)) for name in FORMATS},
        "bare cast": bare_cast,
    }
    losses = {}
    if rank == 0:
        print(f"{len(windows) * WINDOW} tokens on {ranks} ranks\nall-reduce  perplexity    change  standard error")
    for name, all_reduce in methods.items():
        losses[name] = torch.tensor([shard.loss(window, all_reduce) for window in windows], dtype=torch.float64)
        gaps = losses[name] - losses["exact"]
        change, error = math.expm1(gaps.mean()), math.exp(gaps.mean()) * gaps.std() / math.sqrt(len(gaps))
        if rank == 0:
            print(f"{name:10}  {math.exp(losses[name].mean()):10.3f}  {change:+8.3%}  {error:14.3%}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
