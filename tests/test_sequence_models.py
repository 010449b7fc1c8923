"""From the same weights, a transformer and an LSTM train as they do in PyTorch."""

import numpy as np
import pytest
from helpers import make
from twins import twins

import nbgrad

STEPS, BATCH, LENGTH, WIDTH, CLASSES = 20, 2, 5, 12, 7


def language_model(nn, body, call):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body = nn.Embedding(CLASSES, WIDTH), body
            self.head = nn.Linear(WIDTH, CLASSES)

        def forward(self, tokens, mask):
            return self.head(call(self.body, self.embed(tokens), mask))

    return Model()


def transformer(nn):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 7, dropout=0.0, batch_first=True)
    return language_model(nn, nn.TransformerEncoder(layer, 2), lambda body, x, mask: body(x, mask))


def lstm(nn):
    body = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
    return language_model(nn, body, lambda body, x, mask: body(x)[0])


def losses(lib, model, wrap=lambda step: step):
    optimizer = lib.optim.Adam(model.parameters(), lr=0.03)
    mask = lib.nn.Transformer.generate_square_subsequent_mask(LENGTH, dtype=lib.float64)

    @wrap
    def step(tokens):
        optimizer.zero_grad()
        logits = model(tokens[:, :-1], mask)
        loss = lib.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    starts = np.random.default_rng(0).integers(CLASSES, size=(STEPS, BATCH, 1))
    return [step(make((each + np.arange(LENGTH + 1)) % CLASSES, lib=lib)).item() for each in starts]


@pytest.mark.parametrize("build", [transformer, lstm])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_training_follows_torch(build, is_compiled, torch, traces):
    ours, theirs = twins(build, torch)
    got = losses(nbgrad, ours, nbgrad.compile(fullgraph=True, disable=not is_compiled))
    np.testing.assert_allclose(got, losses(torch, theirs), rtol=0, atol=1e-6)
    assert got[-1] < 0.8 * got[0]
    assert is_compiled <= len(traces) <= 3  # the first steps also make the optimizer's state
