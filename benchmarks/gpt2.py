"""Tokens per second of examples/gpt2.py beside `transformers` on PyTorch, which must agree.

python -m benchmarks.gpt2 [NAME_ON_THE_HUB]
"""

import multiprocessing
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

PROMPT, TOKENS, ROUNDS = [464, 2106, 286, 11353, 32488], 100, 3


def with_nbgrad(folder):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt2.py"))
    model = example["load"](Path(folder))
    logits = model(example["torch"].tensor([PROMPT])).detach().numpy()
    return logits, lambda: list(example["generate"](model, PROMPT, TOKENS))


def with_transformers(folder):
    import torch
    import transformers

    model, prompt = transformers.GPT2LMHeadModel.from_pretrained(folder), torch.tensor([PROMPT])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    logits = model(prompt).logits.detach().numpy()
    return logits, lambda: model.generate(prompt, **options)[0, len(PROMPT) :].tolist()


def measure(library, folder):
    (logits, generate), seconds = library(folder), []
    for _ in range(1 + ROUNDS):
        start, tokens = time.perf_counter(), generate()
        seconds.append(time.perf_counter() - start)
    return logits, tokens, len(tokens) / min(seconds)


def main(name="distilbert/distilgpt2"):
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    found = []
    for library in (with_nbgrad, with_transformers):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found.append(process.submit(measure, library, folder).result())
    (logits, tokens, ours), (their_logits, their_tokens, theirs) = found
    error = np.abs(logits - their_logits).max()
    print(f"tokens per second: nbgrad {ours:.1f}, transformers {theirs:.1f}, {ours / theirs:.2f}x")
    print(f"logits differ by {error:.1e}; the same greedy text: {tokens == their_tokens}")
    return 0 if error < 1e-3 and tokens == their_tokens else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
