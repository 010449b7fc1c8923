"""Fit a network to noisy samples of a surface, with each batch split among several processes.

    mpiexec -n 2 python examples/data_parallel.py [--checkpoint FILE] [--epochs N] [--compile]

Any number of ranks that divides the batch reaches the same weights, as does plain ``python``.
With ``--checkpoint`` it saves after each epoch, and carries on from that file if it exists.
"""

import argparse
import sys
from pathlib import Path

import nbgrad as torch
import nbgrad.distributed as dist
from nbgrad.nn.parallel import DistributedDataParallel
from nbgrad.utils.data import DataLoader, DistributedSampler, TensorDataset

nn = torch.nn
SAMPLES = 1024
BATCH_SIZE = 64  # over all the ranks


def make_dataset() -> TensorDataset:
    """The same on every rank."""
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(SAMPLES, 2, generator=generator)
    noise = torch.randn(SAMPLES, 1, generator=generator)
    return TensorDataset(points, points[:, :1].tanh() * points[:, 1:] + 0.05 * noise)


def train(epochs: int, checkpoint: Path | None, compiles: bool) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH_SIZE % ranks:
        sys.exit(f"The number of ranks must divide the batch of {BATCH_SIZE}, but is {ranks}")
    dataset = make_dataset()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH_SIZE // ranks, sampler=sampler)

    torch.manual_seed(rank)  # the wrapper gives every rank the weights of rank 0
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    done = 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]

    @torch.compile(disable=not compiles)
    def step(points: torch.Tensor, heights: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(points), heights)
        loss.backward()  # which ends by averaging the gradients
        optimizer.step()
        return loss.detach()

    for epoch in range(done, epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for points, heights in loader:
            total += step(points, heights)
        dist.all_reduce(total, dist.ReduceOp.AVG)
        if rank == 0:
            if checkpoint:  # `save` is atomic, so a kill leaves the old file or the new one
                state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"epochs": epoch + 1}, checkpoint)
            print(
                f"epoch {epoch + 1:2}/{epochs}  loss {total.item() / len(loader):.5f}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a surface in several processes.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--compile", action="store_true", help="run each step as one native call")
    options = parser.parse_args()

    torch.set_default_dtype(torch.float64)
    dist.init_process_group()
    train(options.epochs, options.checkpoint, options.compile)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
