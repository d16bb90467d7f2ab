"""Trains nn.LSTM to predict the next letter."""

import torch
import torch.nn.functional as F
from common import compare, letter_batches
from torch import nn

RATE, WARM_UP = 3e-3, 20


def train(wrap, steps):
    embed, lstm, head = nn.Embedding(128, 32), nn.LSTM(32, 96, 2), nn.Linear(96, 128)
    parameters = [*embed.parameters(), *lstm.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters)
    batches = letter_batches(16, 32)

    @wrap
    def step(number):
        letters, following = next(batches)
        optimizer.param_groups[0]["lr"] = RATE * min(1.0, number / WARM_UP)
        optimizer.zero_grad()
        outputs, _ = lstm(embed(letters))
        loss = F.cross_entropy(head(outputs).flatten(0, 1), following.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    for number in range(1, steps + 1):
        yield step(number)


if __name__ == "__main__":
    compare(train, steps=300)
