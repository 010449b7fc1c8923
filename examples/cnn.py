"""Train a convolutional network to read handwritten digits, and print its accuracy on unseen ones.

    python examples/cnn.py [--seed N] [--epochs N] [--compile]

To run it on PyTorch, change the import of nbgrad to ``import torch``.

The data are the 1,797 images of 8 x 8 pixels that scikit-learn ships, from E. Alpaydin and
C. Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning Repository (1998).
"""

import argparse
import sys

import nbgrad as torch

nn = torch.nn
BATCH_SIZE = 64
HELD_OUT = 453  # leaves whole batches


def load_digits() -> tuple[torch.Tensor, torch.Tensor]:
    """The images, with one channel of pixels between 0 and 1, and their labels."""
    try:
        from sklearn import datasets
    except ImportError:
        sys.exit("This example needs scikit-learn, which nbgrad's `examples` extra installs")
    pixels, labels = datasets.load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    return images, torch.tensor(labels, dtype=torch.int64)


def block(inputs: int, outputs: int) -> nn.Module:
    """Halves the height and the width."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def train(
    model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, compiled: bool
) -> None:
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = torch.compile(step) if compiled else step
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - epoch / epochs)
        batches = torch.randperm(len(images)).split(BATCH_SIZE)
        total = sum(run(images[batch], labels[batch]).item() * len(batch) for batch in batches)
        print(f"epoch {epoch + 1:2}/{epochs}  loss {total / len(images):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of handwritten digits.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="compile the whole training step")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    images, labels = load_digits()
    order = torch.randperm(len(images))
    held_out, training = order[:HELD_OUT], order[HELD_OUT:]

    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 2 * 2, 10))
    train(model, images[training], labels[training], options.epochs, options.compile)

    model.eval()
    with torch.no_grad():
        guesses = model(images[held_out]).argmax(1)
    correct = (guesses == labels[held_out]).sum().item()
    print(f"held-out accuracy: {correct / HELD_OUT:.2%}")


if __name__ == "__main__":
    main()
