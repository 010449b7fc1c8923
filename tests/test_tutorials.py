"""Programs in the style of tutorials give PyTorch's numbers, eager or compiled.

Each takes the library, a source of numbers and a decorator for its step, and yields results.
"""

import copy
import math
import pickle

import numpy as np
import pytest
from helpers import assert_close, make, values
from twins import assert_like_torch

import nbgrad
from nbgrad.nn import functional as F


class Numbers:
    """The same random numbers for either library, in float64."""

    def __init__(self, lib):
        self.lib, self.rng = lib, np.random.default_rng(0)

    def normal(self, *shape):
        return make(self.rng.standard_normal(shape), lib=self.lib)

    def integers(self, high, *shape):
        return make(self.rng.integers(high, size=shape), lib=self.lib)

    def drawn(self, model):
        for parameter in model.double().parameters():
            parameter.data.copy_(0.3 * self.normal(*parameter.shape))
        return model


def resnet(torch, numbers, wrap):
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU(inplace=True)
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride)

        def forward(self, x):
            out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            out += self.shortcut(x)
            out = self.relu(out)
            return F.avg_pool2d(out, out.size()[2:]).view(out.size(0), -1)

    model = numbers.drawn(nn.Sequential(Block(2, 4, 2), nn.Linear(4, 3)))
    average = copy.deepcopy(model).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

    @wrap
    def step(images, labels):
        optimizer.zero_grad()
        outputs = model(images)
        F.cross_entropy(outputs, labels, label_smoothing=0.1).backward()
        optimizer.step()
        for kept, new in zip(average.parameters(), model.parameters()):
            kept.data.mul_(0.9).add_(new.data, alpha=0.1)
        _, predicted = torch.max(outputs.data, 1)
        return predicted.eq(labels).sum()

    for _ in range(4):
        yield step(numbers.normal(4, 2, 8, 8), numbers.integers(3, 4))
        scheduler.step()
    yield from model.state_dict().values()
    yield average(numbers.normal(4, 2, 8, 8))


def vae(torch, numbers, wrap):
    nn, F = torch.nn, torch.nn.functional
    encode = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ELU(), nn.Linear(8, 4))
    decode = nn.Sequential(nn.Linear(2, 16), nn.Sigmoid(), nn.Unflatten(1, (4, 4)))
    model = numbers.drawn(nn.ModuleDict({"encode": encode, "decode": decode}))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, amsgrad=True)

    @wrap
    def step(x, noise):
        model.zero_grad()
        mean, log_variance = encode(x).chunk(2, dim=-1)
        decoded = decode(noise.mul(log_variance.mul(0.5).exp_()).add_(mean))
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        loss = F.binary_cross_entropy(decoded, x, reduction="sum") + divergence
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(4):
        yield step(numbers.normal(5, 4, 4).sigmoid(), numbers.normal(5, 2))


def gan(torch, numbers, wrap):
    """With a gradient penalty, which differentiates the critic twice."""
    nn = torch.nn
    generator = nn.Sequential(nn.ConvTranspose2d(3, 2, 4), nn.BatchNorm2d(2), nn.Tanh())
    critic = nn.Sequential(nn.Conv2d(2, 3, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(3, 1, 2))
    for_generator, for_critic = (
        torch.optim.Adam(numbers.drawn(each).parameters(), 0.01, betas=(0.5, 0.999), eps=1e-4)
        for each in (generator, critic)
    )
    criterion = nn.BCEWithLogitsLoss()

    @wrap
    def step(real, noise):
        critic.zero_grad()
        label = real.new_full((real.size(0),), 1.0)
        criterion(critic(real).view(-1), label).backward()
        fake = generator(noise)
        criterion(critic(fake.detach()).view(-1), label.fill_(0)).backward()
        mixed = (0.3 * real + 0.7 * fake.detach()).requires_grad_(True)
        (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = ((slopes.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()
        penalty.backward()
        for_critic.step()
        generator.zero_grad()
        loss = criterion(critic(fake).view(-1), label.fill_(1))
        loss.backward()
        for_generator.step()
        return loss.detach(), penalty.detach()

    for _ in range(4):
        yield from step(numbers.normal(4, 2, 4, 4), numbers.normal(4, 3, 1, 1))


def char_rnn(torch, numbers, wrap):
    nn, F = torch.nn, torch.nn.functional
    embed, rnn, head = nn.Embedding(7, 6), nn.LSTM(6, 6, 2), nn.Linear(6, 7)
    head.weight = embed.weight
    model = numbers.drawn(nn.ModuleList([embed, rnn, head]))

    @wrap
    def step(text, hidden):
        model.zero_grad()
        rnn.flatten_parameters()
        output, hidden = rnn(embed(text[:-1]), tuple(each.detach() for each in hidden))
        loss = F.nll_loss(F.log_softmax(head(output).view(-1, 7), dim=1), text[1:].view(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for each in model.parameters():
            each.data.add_(each.grad, alpha=-1.0)
        return loss, hidden

    hidden = tuple(next(model.parameters()).new_zeros(2, 3, 6) for _ in range(2))
    for _ in range(4):
        loss, hidden = step(numbers.integers(7, 5, 3), hidden)
        yield loss
    with torch.no_grad():
        logits = head(hidden[0][-1]) / 0.8
        logits[logits < torch.topk(logits, 3).values[:, [-1]]] = -math.inf
        yield logits.softmax(-1)


def gaussian_process(torch, numbers, wrap):
    x, y, new = numbers.normal(6, 2), numbers.normal(6, 1), numbers.normal(3, 2)
    logs = numbers.drawn(torch.nn.ParameterList([torch.zeros(2), torch.zeros(())]))
    optimizer = torch.optim.RMSprop(logs.parameters(), 0.01)

    def kernel(a, b):
        return torch.exp(-0.5 * torch.cdist(a / logs[0].exp(), b / logs[0].exp()) ** 2)

    @wrap
    def step():
        optimizer.zero_grad()
        factor = torch.linalg.cholesky(kernel(x, x) + logs[1].exp() * torch.eye(6).to(x))
        weights = torch.cholesky_solve(y, factor)
        loss = 0.5 * y.T @ weights + factor.diag().log().sum()
        loss.backward()
        optimizer.step()
        return loss.detach(), factor.detach()

    for _ in range(4):
        loss, factor = step()
        yield loss
    v = torch.linalg.solve_triangular(factor, kernel(x, new), upper=False)
    yield torch.linalg.eigvalsh(kernel(new, new) - v.mT @ v)


def seq2seq(torch, numbers, wrap):
    """A packed bidirectional encoder, and a decoder that attends and feeds on its own guesses."""
    nn, F, rnn = torch.nn, torch.nn.functional, torch.nn.utils.rnn
    embed, head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 7)
    encoder, decoder = nn.GRU(4, 2, batch_first=True, bidirectional=True), nn.GRUCell(8, 4)
    model = numbers.drawn(nn.ModuleList([embed, head, encoder, decoder]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    lengths = [2, 4, 3]

    @wrap
    def step(source, target):
        optimizer.zero_grad()
        packed = rnn.pack_padded_sequence(embed(source), lengths, True, enforce_sorted=False)
        memory, last = encoder(packed)
        memory, _ = rnn.pad_packed_sequence(memory, batch_first=True)
        hidden, token = torch.cat((last[-2], last[-1]), dim=1), target[:, 0]
        outputs = memory.new_zeros(3, 3, 7)
        for t in range(1, 3):
            scores = torch.einsum("bh,bth->bt", hidden, memory).masked_fill(source == 0, -1e10)
            context = torch.bmm(F.softmax(scores, dim=1).unsqueeze(1), memory).squeeze(1)
            hidden = decoder(torch.cat((embed(token), context), 1), hidden)
            outputs[:, t] = head(hidden)
            token = outputs[:, t].topk(1)[1].squeeze(-1).detach()
        loss = F.cross_entropy(outputs[:, 1:].transpose(1, 2), target[:, 1:], ignore_index=0)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(4):
        source = rnn.pad_sequence([1 + numbers.integers(6, n) for n in lengths], batch_first=True)
        yield step(source, numbers.integers(7, 3, 3))


def loaded_regression(torch, numbers, wrap):
    class Rows(torch.utils.data.Dataset):
        table = np.random.default_rng(1).standard_normal((10, 4))

        def __len__(self):
            return len(self.table)

        def __getitem__(self, index):
            return {"x": torch.from_numpy(self.table[index, :3]), "y": self.table[index, 3]}

    model = numbers.drawn(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork")

    @wrap
    def step(batch):
        optimizer.zero_grad(set_to_none=True)
        x, y = (batch[key].to(model.weight.device, non_blocking=True) for key in "xy")
        loss = torch.nn.functional.smooth_l1_loss(model(x).squeeze(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(3):
        scheduler.step(sum(map(step, loader)))
        yield model.weight.clone()


# Each runs in one way, as the other would compile as many kernels again.
EAGER, COMPILED = [resnet, vae, seq2seq, loaded_regression], [gan, char_rnn, gaussian_process]


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("program", EAGER + COMPILED)
def test_program_gives_pytorchs_numbers(program, torch, traces):
    wrap = nbgrad.compile(fullgraph=True, disable=program in EAGER)
    ours = program(nbgrad, Numbers(nbgrad), wrap)
    theirs = program(torch, Numbers(torch), lambda step: step)
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(values(got), values(expected), rtol=0, atol=1e-9, strict=True)
    assert len(traces) <= 3


def test_the_usual_opening_lines(monkeypatch):
    monkeypatch.setattr(nbgrad.backends.cudnn, "benchmark", True)
    assert not (nbgrad.backends.mps.is_available() or nbgrad.backends.cudnn.is_available())
    assert nbgrad.accelerator.is_available() == nbgrad.cuda.is_available()
    for has_gpu, expected in ((True, nbgrad.device("cuda")), (False, None)):
        monkeypatch.setattr(nbgrad.cuda, "device_count", has_gpu.__int__)
        assert nbgrad.accelerator.current_accelerator() == expected


def test_layers_are_at_the_top_level_only_where_pytorch_has_them(torch):
    shared = {name for name, value in vars(F).items() if getattr(nbgrad, name, None) is value}
    assert {"conv2d", "layer_norm", "cosine_similarity"} <= shared
    assert {name for name in shared if name[0] != "_"} <= set(dir(torch))


def test_a_module_compiles_in_place(traces):
    model, x, seen = nbgrad.nn.Linear(2, 2), nbgrad.ones(2), []
    expected, printed = model(x), repr(model)
    model.register_forward_hook(lambda module, args, output: seen.append(output))
    model.compile(fullgraph=True)
    for _ in range(3):
        model(x).sum().backward()
    assert len(traces) == 1 and len(seen) == 3
    assert_close(seen[-1], expected)
    assert_close(model.bias.grad, [3, 3])
    assert list(model.state_dict()) == ["weight", "bias"] and repr(model) == printed
    with pytest.raises(ValueError, match="Invalid backend"):
        model.compile(backend="none")
    model.compile(disable=True)
    assert model(x[None]).shape == (1, 2) and len(traces) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_compiled_module_uses_its_own_weights(duplicate):
    model, x = nbgrad.nn.Linear(2, 2), nbgrad.ones(2)
    model.compile()
    before, twin = model(x), duplicate(model)
    twin.bias.detach().add_(1)
    assert_close(twin(x), before + 1)
    assert_close(model(x), before)


@pytest.mark.parametrize("text", ["Softsign()", "Softmin(1)", "Dropout1d(0.0)"])
def test_small_layers_match_torch(text, torch, rng):
    assert_like_torch(torch, lambda nn: eval(f"nn.{text}"), [rng.standard_normal((3, 4))])


@pytest.mark.parametrize("shape", [(3, 4), (3, 1), (3,)])
def test_gaussian_loss_matches_torch(shape, torch, rng):
    arrays = [*rng.standard_normal((2, 3, 4)), np.linspace(0, 2, math.prod(shape)).reshape(shape)]
    assert_like_torch(torch, lambda nn: nn.GaussianNLLLoss(full=True, eps=0.1), arrays)


def test_gaussian_loss_checks_its_variance():
    x = nbgrad.zeros(3, 4)
    assert F.gaussian_nll_loss(x, x + 2, 4.0).item() == pytest.approx(0.5 + math.log(2))
    with pytest.raises(ValueError, match="negative"):
        F.gaussian_nll_loss(x, x, x - 1)
    with pytest.raises(ValueError, match="incorrect size"):
        F.gaussian_nll_loss(x, x, x[0])


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("rank", [1, 3])
def test_whole_channels_drop_out(rank, batch):
    layer = getattr(nbgrad.nn, f"Dropout{rank}d")()
    rows = values(layer(nbgrad.ones(*batch, 40, *[2] * rank))).reshape(-1, 40, 2**rank)
    assert (rows == rows[..., :1]).all() and all(set(each.flat) == {0, 2} for each in rows)
    with pytest.raises(RuntimeError, match=f"Expected {rank + 1}D or {rank + 2}D"):
        layer(nbgrad.ones(2))


def test_gumbel_softmax_draws_classes_with_the_soft_gradient():
    logits = nbgrad.tensor([0.1, 0.3, 0.6, 0.0]).log().requires_grad_()
    draws = []
    for hard in (False, True):
        nbgrad.manual_seed(0)
        draw = F.gumbel_softmax(logits.expand(4000, 4), 0.5, hard)
        draws.append((values(draw), *nbgrad.autograd.grad(draw[:, 0].sum(), logits)))
    (soft, soft_gradient), (hard, hard_gradient) = draws
    assert (hard == np.eye(4)[soft.argmax(1)]).all()
    np.testing.assert_allclose(hard.mean(0), [0.1, 0.3, 0.6, 0], atol=0.025)
    assert_close(hard_gradient, soft_gradient)
    assert soft_gradient[0] > 0 > soft_gradient[1]
