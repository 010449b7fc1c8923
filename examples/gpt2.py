"""Continue a text with GPT-2.

    python examples/gpt2.py [PROMPT] [--model NAME_OR_FOLDER] [--tokens N] [--temperature T]

The model is fetched from the Hugging Face Hub, unless ``--model`` names a folder with its
config.json, model.safetensors and tokenizer.json. The default is Hugging Face's DistilGPT2, and
``openai-community/gpt2`` works too. The architecture is from A. Radford et al., "Language Models
are Unsupervised Multitask Learners" (2019).
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import nbgrad as torch

nn, F, Tensor = torch.nn, torch.nn.functional, torch.Tensor
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# A step attends to a multiple of so many places in the cache, so that it is seldom traced again.
WINDOW_STEP = 128
# The checkpoint's options that would change the arithmetic, and the values that are written here.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = 50256


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, places: Tensor, cache: Tensor | None) -> Tensor:
        # The queries, keys and values, each of shape (batch, heads, length, width).
        parts = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is None:
            mixed = F.scaled_dot_product_attention(*parts, is_causal=True)
        else:
            cache[:, :, :, places] = parts[1:]
            visible = torch.arange(cache.size(3), device=x.device) <= places[:, None]
            mixed = F.scaled_dot_product_attention(parts[0], *cache, visible)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, config.n_inner or 4 * config.n_embd)
        self.c_proj = nn.Linear(self.c_fc.out_features, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, places: Tensor, cache: Tensor | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), places, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    """Its parameters have the checkpoint's names."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def features(self, tokens: Tensor, places: Tensor, caches: Sequence[Tensor | None]) -> Tensor:
        x = self.wte(tokens) + self.wpe(places)
        for block, cache in zip(self.h, caches):
            x = block(x, places, cache)
        return self.ln_f(x)

    def forward(self, tokens: Tensor) -> Tensor:
        """For tokens of shape (batch, length), the logits of what follows each."""
        places = torch.arange(tokens.size(1), device=tokens.device)
        return F.linear(self.features(tokens, places, [None] * len(self.h)), self.wte.weight)


def next_logits(model: GPT2, tokens: Tensor, places: Tensor, caches: Sequence[Tensor]) -> Tensor:
    """The logits after the last token. The tokens' keys and values go in the caches."""
    return F.linear(model.features(tokens, places, caches)[:, -1], model.wte.weight)


# The place is a tensor and the caches keep their size, so one trace serves many tokens.
compiled_next_logits = torch.compile(next_logits, fullgraph=True)


@torch.no_grad()
def generate(
    model: GPT2, prompt: Sequence[int], count: int, temperature: float = 0.0
) -> Iterator[int]:
    """Up to ``count`` more tokens: the likeliest ones, or with a ``temperature`` random ones."""
    config, weight, length = model.config, model.wte.weight, len(prompt) + count
    if not prompt or length > config.n_positions:
        raise ValueError(
            f"The prompt needs at least one token, and the whole text at most {config.n_positions},"
            f" but they have {len(prompt)} and {length}"
        )
    shape = 2, 1, config.n_head, length + -length % WINDOW_STEP, config.n_embd // config.n_head
    caches = [weight.new_zeros(shape) for _ in model.h]
    tokens = torch.tensor([prompt], device=weight.device)
    places = torch.arange(length, device=weight.device)
    for end in range(len(prompt), length):
        windows = [cache[:, :, :, : end + -end % WINDOW_STEP] for cache in caches]
        step = compiled_next_logits if tokens.size(1) == 1 else next_logits
        logits = step(model, tokens, places[end - tokens.size(1) : end], windows)
        if temperature:
            tokens = (logits / temperature).softmax(-1).multinomial(1)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        if (token := tokens.item()) == config.eos_token_id:
            return
        yield token


def load(folder: Path, device: str | None = None) -> GPT2:
    """The model in a folder that `transformers` could have saved."""
    options = json.loads((folder / "config.json").read_text())
    for name, assumed in ASSUMED.items():
        if options.get(name, assumed) != assumed:
            raise ValueError(f"This example needs {name}={assumed!r}, not {options[name]!r}")
    config = Config(**{f.name: options[f.name] for f in fields(Config) if f.name in options})
    with torch.device("meta"):
        model = GPT2(config)
    saved = torch.load(folder / "model.safetensors", map_location="cpu", mmap=True)
    saved = {name.removeprefix("transformer."): tensor for name, tensor in saved.items()}
    state = {}
    for name in model.state_dict().keys() & saved.keys():  # some files also hold causal masks
        # The file has the blocks' matrices as (inputs, outputs), and Linear the other way round.
        tensor = saved[name].t() if name.startswith("h.") else saved[name]
        state[name] = torch.empty(tensor.shape, device=device).copy_(tensor)
    model.load_state_dict(state, assign=True)
    return model.eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("prompt", nargs="?", default="The history of automatic differentiation")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=50, help="how many to add, at most")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)
    if options.temperature < 0:
        parser.error("--temperature cannot be negative")

    folder = Path(options.model)
    try:
        from tokenizers import Tokenizer

        if not folder.is_dir():
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(options.model, allow_patterns=FILES))
    except ImportError as error:
        sys.exit(f"This example needs {error.name}, which nbgrad's `examples` extra installs")
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        sys.exit(f"{options.model} lacks {', '.join(missing)}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = tokenizer.encode(options.prompt).ids

    torch.manual_seed(options.seed)
    stream, stamps = tokenizer.decode_stream(), []
    try:
        model = load(folder, options.device)
        print(options.prompt, end="", flush=True)
        for token in generate(model, prompt, options.tokens, options.temperature):
            print(stream.step(token) or "", end="", flush=True)  # None within a letter
            stamps.append(time.perf_counter())
    except ValueError as error:
        sys.exit(f"\n{error}")
    print()
    if len(stamps) > 2:  # the first token reads the prompt, and the second is traced
        rate = (len(stamps) - 2) / (stamps[-1] - stamps[1])
        print(f"{rate:.1f} tokens per second", file=sys.stderr)


if __name__ == "__main__":
    main()
