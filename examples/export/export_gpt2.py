"""Exports a GPT-2 training step with its schedule, for train.cpp to go on with.

    python examples/export/export_gpt2.py gpt2.stoker

After writing the file, it trains on as train.cpp does, so that the losses can be compared.
"""

import math
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import stoker

VOCABULARY, BATCH, LENGTH = 8192, 8, 128
WARM_UP = 6


def batch(number):
    """Counts in steps of seven: something to learn, which train.cpp can make too."""
    return (torch.arange(BATCH * LENGTH).view(BATCH, LENGTH) * 7 + number * 14) % VOCABULARY


def main(path):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=256,
        n_layer=4,
        n_head=4,
        n_positions=LENGTH,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / WARM_UP, math.sqrt(WARM_UP / (done + 1)))
    )

    @stoker.compile(fullgraph=True)
    def step(tokens):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss.detach()

    while step.stats().replays == 0:
        step(batch(0))
    stoker.export(step, path)

    for number in range(1, 7):
        print(f"step {number}: loss {step(batch(number)):.6f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "gpt2.stoker")
