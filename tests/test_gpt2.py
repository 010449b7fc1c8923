"""The GPT-2 example, on a tiny random checkpoint."""

import json

import numpy as np
import pytest
from helpers import values
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import nbgrad
from examples import gpt2

WORDS, WIDTH, HEADS, LAYERS = 40, 12, 2, 2
CONFIG = {"model_type": "gpt2", "vocab_size": WORDS, "n_embd": WIDTH, "n_head": HEADS}
CONFIG |= {"n_layer": LAYERS, "n_positions": 160, "eos_token_id": None, "bos_token_id": None}
PROMPT = [3, 14, 15, 9, 26]


def random_weights():
    layers = {"ln_f": (WIDTH,)}
    for i in range(LAYERS):
        block = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
        block |= {
            "ln_2": (WIDTH,),
            "mlp.c_fc": (WIDTH, 4 * WIDTH),
            "mlp.c_proj": (4 * WIDTH, WIDTH),
        }
        layers |= {f"h.{i}.{name}": shape for name, shape in block.items()}
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (CONFIG["n_positions"], WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.05 if name.endswith("bias") else 0.5, shape).astype("float32")
        for name, shape in shapes.items()
    }


WEIGHTS = random_weights()


def reference(tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def dense(x, name):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    length = len(tokens)
    x = WEIGHTS["wte.weight"][tokens].astype(float) + WEIGHTS["wpe.weight"][:length]
    for h in (f"h.{i}" for i in range(LAYERS)):
        parts = dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = parts.reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
        powers = np.tril(np.exp(q @ k.mT / np.sqrt(WIDTH / HEADS)))
        mixed = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        x = x + dense(mixed.reshape(length, WIDTH), f"{h}.attn.c_proj")
        y = dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(y, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ WEIGHTS["wte.weight"].T


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    named = {f"transformer.{name}": array for name, array in WEIGHTS.items()}
    save_file(named, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def test_logits(folder):
    logits = gpt2.load(folder)(nbgrad.tensor([PROMPT]))
    assert_allclose(values(logits)[0], reference(PROMPT), atol=1e-4)


def test_greedy_text_through_the_cache(folder, traces):
    text = PROMPT + list(gpt2.generate(gpt2.load(folder), PROMPT, gpt2.WINDOW_STEP))
    assert text[len(PROMPT) :] == reference(text).argmax(1)[len(PROMPT) - 1 : -1].tolist()
    assert len(set(text)) > 10 and len(traces) <= 2  # one for each window


def test_text_that_is_too_long_is_refused(folder):
    with pytest.raises(ValueError, match="at most 160"):
        next(gpt2.generate(gpt2.load(folder), PROMPT, 160))


def test_other_architectures_are_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"activation_function": "relu"}))
    with pytest.raises(ValueError, match="'relu'"):
        gpt2.load(folder)


def test_command(folder, device, capsys):
    tokenizers = pytest.importorskip("tokenizers", minversion="1.0")
    letters = [chr(ord("A") + i) for i in range(WORDS)]
    arguments = ["".join(letters[i] for i in PROMPT), "--model", str(folder), "--device", device]
    with pytest.raises(SystemExit, match=r"lacks tokenizer\.json"):
        gpt2.main(arguments)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, range(WORDS))), []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    gpt2.main([*arguments, "--tokens", "4"])
    text = PROMPT + list(gpt2.generate(gpt2.load(folder), PROMPT, 4))
    assert capsys.readouterr().out == "".join(letters[i] for i in text) + "\n"
