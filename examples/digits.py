"""Trains a classifier on scikit-learn's handwritten digits, first eagerly and then compiled."""

import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import stoker

EPOCHS, BATCH, HELD_OUT = 40, 64, 389


def train(name, wrap):
    """Returns the accuracy on held-out digits, and the median time of a step."""
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    pixels, labels = torch.tensor(pixels).float()[order] / 16, torch.tensor(labels)[order]
    count = len(labels) - HELD_OUT

    model = nn.Sequential(
        nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * count // BATCH)

    def step(x, y):
        nonlocal total
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.05)
        loss.backward()
        optimizer.step()
        schedule.step()
        total += loss.item() * len(x)

    step = wrap(step)

    times = []
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in torch.randperm(count).split(BATCH):
            x, y = pixels[batch], labels[batch]
            start = time.perf_counter()
            step(x, y)
            times.append(time.perf_counter() - start)
        if epoch % 10 == 0:
            print(f"{name:8} epoch {epoch}/{EPOCHS}  loss {total / count:.3f}", flush=True)

    guesses = model.eval()(pixels[count:]).argmax(1)
    return (guesses == labels[count:]).float().mean().item(), statistics.median(times)


def main():
    results = {
        "eager": train("eager", lambda step: step),
        "compiled": train("compiled", lambda step: stoker.compile(step, fullgraph=True)),
    }
    print()
    for name, (accuracy, seconds) in results.items():
        print(f"{name:8} accuracy {accuracy:.1%}  {seconds * 1e6:5.0f} us a step")
    print(f"speed-up {results['eager'][1] / results['compiled'][1]:.1f}x")


if __name__ == "__main__":
    main()
