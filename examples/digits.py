"""Train a small network to read handwritten digits, and print its accuracy on unseen ones.

    python examples/digits.py [--seed N] [--epochs N]

To run it on PyTorch, change the import of nbgrad to ``import torch``.

The data are the 1,797 images of 8 x 8 pixels that scikit-learn ships, from E. Alpaydin and
C. Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning Repository (1998).
"""

import argparse
import sys

import nbgrad as torch

nn = torch.nn
BATCH_SIZE = 64
HELD_OUT = 450


def load_digits() -> tuple[torch.Tensor, torch.Tensor]:
    """The images, as rows of 64 pixels between 0 and 1, and their labels."""
    try:
        from sklearn import datasets
    except ImportError:
        sys.exit("This example needs scikit-learn, which nbgrad's `examples` extra installs")
    pixels, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels, dtype=torch.int64)


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - epoch / epochs)
        total = 0.0
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = criterion(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        print(f"epoch {epoch + 1:2}/{epochs}  loss {total / len(images):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of handwritten digits.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    images, labels = load_digits()
    order = torch.randperm(len(images))
    held_out, training = order[:HELD_OUT], order[HELD_OUT:]

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    train(model, images[training], labels[training], options.epochs)

    with torch.no_grad():
        guesses = model(images[held_out]).argmax(1)
    correct = (guesses == labels[held_out]).sum().item()
    print(f"held-out accuracy: {correct / HELD_OUT:.2%}")


if __name__ == "__main__":
    main()
