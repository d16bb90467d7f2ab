"""Trains a Wasserstein GAN with a gradient penalty on scikit-learn's handwritten digits."""

import torch
from common import compare
from sklearn.datasets import load_digits
from torch import nn

BATCH, NOISE, CRITIC_STEPS = 64, 16, 5


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


def train(wrap, steps):
    digits = torch.tensor(load_digits().data).float() / 16
    generator, critic = mlp(NOISE, 64).append(nn.Sigmoid()), mlp(64, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.9))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.9))
    count = 0

    @wrap
    def step(real):
        nonlocal count
        fake = generator(torch.randn(BATCH, NOISE))
        between = torch.lerp(real, fake.detach(), torch.rand(BATCH, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        distance = critic(real).mean() - critic(fake.detach()).mean()
        critic_optimizer.zero_grad()
        (10 * (slope.norm(dim=1) - 1).square().mean() - distance).backward()
        critic_optimizer.step()

        count += 1
        if count % CRITIC_STEPS == 0:
            generator_optimizer.zero_grad()
            (-critic(fake).mean()).backward()
            generator_optimizer.step()
        return distance.item()

    for _ in range(steps):
        yield step(digits[torch.randint(len(digits), (BATCH,))])


if __name__ == "__main__":
    compare(train, steps=2000)
