"""Whole training runs on other people's libraries, unedited, timed from first step to last.

programs.py                                 all ten programs, in every way
programs.py sb3_ppo --with enable --rounds 3
programs.py --check                         compares how the weights moved

`step` wraps the library's own training function in `stoker.compile`, which is the one line that a
user would try. `enable` wraps nothing and calls `stoker.enable()`. Each run is a new process with
an empty cache, so recordings and compiling count. Memory is that process's peak resident size.
Single runs differ by a quarter on a shared machine: `--rounds` takes turns and keeps the best.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import processes
import torch
import torch.nn.functional as F
from run import machine
from tables import Ratio, Row, markdown
from torch import nn

import stoker

WAYS = ("step", "enable")
# How far from eager's the weights may end, as a share of the distance that eager's moved. Rounding
# alone gives 0.1 for L-BFGS, and 0.005 for the rest.
TOLERANCE = 0.3

Wrap = Callable[[Any], Any]
Run = tuple[Callable[[], Any], nn.Module]  # what is timed, and what it trains
Result = dict[str, Any] | str  # a run's measurements, or its error
PROGRAMS: dict[str, tuple[Callable[[Wrap, int], Run], int]] = {}


def program(steps: int) -> Callable[[Any], Any]:
    def register(build: Any) -> Any:
        PROGRAMS[build.__name__] = (build, steps)
        return build

    return register


def repeat(step: Callable[[], Any], times: int) -> Callable[[], Any]:
    return lambda: [step() for _ in range(times)]


def agent(wrap: Wrap, steps: int, algorithm: str, world: str, **options: Any) -> Run:
    import stable_baselines3

    model = getattr(stable_baselines3, algorithm)(
        "MlpPolicy", world, seed=0, device="cpu", **options
    )
    model.train = wrap(model.train)
    return partial(model.learn, steps), model.policy


@program(10_240)
def sb3_ppo(wrap: Wrap, steps: int) -> Run:
    """NumPy shuffles and buffers, lists of losses, a logger."""
    return agent(wrap, steps, "PPO", "CartPole-v1", n_steps=512)


@program(1_200)
def sb3_sac(wrap: Wrap, steps: int) -> Run:
    """A NumPy replay buffer, three optimizers and target networks."""
    return agent(wrap, steps, "SAC", "Pendulum-v1")


@program(1_000)
def pyg_batches(wrap: Wrap, steps: int) -> Run:
    """Graph classification: sizes never repeat, and some depend on values."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCN, global_mean_pool

    def graph(label: int) -> Data:
        nodes = random.randint(10, 60)
        edges = torch.randint(nodes, (2, nodes + random.randint(0, 20)))
        edges = torch.cat([edges, edges.flip(0)], 1)
        return Data(torch.randn(nodes, 16) + label, edges, y=torch.tensor([label]))

    loader = DataLoader([graph(i % 2) for i in range(640)], 32, shuffle=True)
    body, head = model = nn.ModuleList([GCN(16, 64, 3), nn.Linear(64, 2)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    @wrap
    def step(batch: Any) -> float:
        optimizer.zero_grad()
        pooled = global_mean_pool(body(batch.x, batch.edge_index), batch.batch)
        loss = F.cross_entropy(head(pooled), batch.y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return repeat(lambda: [step(batch) for batch in loader], steps // len(loader)), model


def heat_equation(wrap: Wrap, steps: int, optimizer: str) -> Run:
    import deepxde as dde

    def residual(x: Any, u: Any) -> Any:
        return dde.grad.jacobian(u, x, j=1) - 0.1 * dde.grad.hessian(u, x, i=0, j=0) + u**3

    dde.config.set_random_seed(0)
    dde.optimizers.LBFGS_options.update(maxiter=steps, iter_per_step=steps, fun_per_step=2 * steps)
    region = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    edge = dde.icbc.DirichletBC(region, lambda x: 0, lambda _, on_edge: on_edge)
    start = dde.icbc.IC(
        region, lambda x: np.sin(3 * np.pi * x[:, :1]), lambda _, at_start: at_start
    )
    data = dde.data.TimePDE(region, residual, [edge, start], 2000, 100, 100)
    model = dde.Model(data, dde.nn.FNN([2, 24, 24, 24, 1], "tanh", "Glorot normal"))
    model.compile(optimizer, lr=1e-3 if optimizer == "adam" else None, verbose=0)
    model.train_step = wrap(model.train_step)
    return partial(model.train, iterations=steps, verbose=0), model.net


@program(1_000)
def deepxde_adam(wrap: Wrap, steps: int) -> Run:
    """NumPy inputs, and a cache of Jacobians that is filled and emptied in each step."""
    return heat_equation(wrap, steps, "adam")


@program(300)
def deepxde_lbfgs(wrap: Wrap, steps: int) -> Run:
    """One call runs every iteration, with a line search on the host."""
    return heat_equation(wrap, steps, "L-BFGS")


@program(1_000)
def gpytorch_svgp(wrap: Wrap, steps: int) -> Run:
    """Memoised operators whose keys are pickled."""
    import gpytorch as gp

    class Model(gp.models.ApproximateGP):
        def __init__(self, points: torch.Tensor) -> None:
            posterior = gp.variational.CholeskyVariationalDistribution(len(points))
            super().__init__(gp.variational.VariationalStrategy(self, points, posterior))
            self.mean = gp.means.ConstantMean()
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel())

        def forward(self, x: torch.Tensor) -> Any:
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.randn(4096, 4)
    y = x.sum(1).sin() + 0.1 * torch.randn(4096)
    model = Model(x[:64].clone())
    bound = gp.mlls.VariationalELBO(gp.likelihoods.GaussianLikelihood(), model, len(x))
    optimizer = torch.optim.Adam(bound.parameters(), 0.01)

    @wrap
    def step() -> float:
        rows = torch.randint(len(x), (256,))
        optimizer.zero_grad()
        loss = -bound(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        return loss.item()

    return repeat(step, steps), bound


@program(2_000)
def pyro_svi(wrap: Wrap, steps: int) -> Run:
    """Effect handlers, and an optimizer that counts steps and decays its rate in Python."""
    import pyro
    from pyro.distributions import HalfNormal, Normal

    x = torch.randn(500, 5)
    y = x @ torch.randn(5) + 0.3 * torch.randn(500)

    def model() -> None:
        slope = pyro.sample("slope", Normal(0.0, 1.0).expand([5]).to_event(1))
        noise = pyro.sample("noise", HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", Normal(x @ slope, noise), obs=y)

    guide = pyro.infer.autoguide.AutoMultivariateNormal(model)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.999})
    svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
    return repeat(wrap(svi.step), steps), guide


@program(200)
def hf_trainer(wrap: Wrap, steps: int) -> Run:
    """Text classification with dynamic padding, a warm-up, accumulation and evaluation."""
    import transformers

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    rows = [torch.randint(1, 4096, (8 + int(random.betavariate(2, 6) * 120),)) for _ in range(3200)]
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(
            vocab_size=4096,
            hidden_size=128,
            num_hidden_layers=4,
            num_attention_heads=4,
            intermediate_size=512,
        )
    )
    arguments = transformers.TrainingArguments(
        "trainer",
        max_steps=steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        warmup_steps=5,
        eval_strategy="steps",
        eval_steps=steps // 2,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collate, rows[64:], rows[:64])
    trainer.training_step = wrap(trainer.training_step)
    return trainer.train, model


@program(1_000)
def lightning_metrics(wrap: Wrap, steps: int) -> Run:
    """`self.log` and torchmetrics in the step; the trainer owns the backward and the update."""
    import lightning
    import torchmetrics
    from sklearn.datasets import load_digits

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(1, 32, 3, padding=1),
                nn.GroupNorm(4, 32),
                nn.GELU(),
                nn.Conv2d(32, 32, 3),
                nn.GELU(),
                nn.Dropout(0.25),
                nn.Flatten(),
                nn.Linear(32 * 36, 10),
            )
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            logits = self.layers(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.log_dict(
                {"loss": loss, "accuracy": self.accuracy(logits, batch[1])}, on_epoch=True
            )
            return loss

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    data = torch.utils.data.TensorDataset(pixels.float().view(-1, 1, 8, 8) / 16, labels)
    model = Classifier()
    model.training_step = wrap(model.training_step)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return partial(trainer.fit, model, torch.utils.data.DataLoader(data, 64, shuffle=True)), model


@program(500)
def muon_mixup(wrap: Wrap, steps: int) -> Run:
    """Mixup by NumPy, Muon and Adafactor on schedules, and an average whose decay warms up."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    model = nn.Sequential(
        nn.Linear(48, 64), nn.TransformerEncoder(layer, 3), nn.Flatten(), nn.Linear(16 * 64, 10)
    )
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 1e-3),
        torch.optim.Adafactor([p for p in model.parameters() if p.ndim != 2], 1e-3),
    ]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, steps) for o in optimizers]
    average, losses = [p.detach().clone() for p in model.parameters()], []

    @wrap
    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        share = float(np.random.beta(0.8, 0.8))
        logits = model(share * x + (1 - share) * x.flip(0))
        loss = share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))
        model.zero_grad()
        loss.backward()
        for part in *optimizers, *schedules:
            part.step()
        losses.append(loss.item())
        for mean, p in zip(average, model.parameters(), strict=True):
            mean.lerp_(p.detach(), max(0.01, 9 / (10 + len(losses))))

    return repeat(lambda: step(torch.randn(16, 16, 48), torch.randint(10, (16,))), steps), model


def train_once(name: str, way: str, share: float) -> dict[str, float]:
    """Runs in a process of its own, and leaves the change in the weights in moved.pt."""
    import torch._dynamo  # Optimizers import it on first use, which is no part of training.

    warnings.simplefilter("ignore")
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    if way == "enable":
        stoker.enable()
    build, steps = PROGRAMS[name]
    train, model = build(stoker.compile if way == "step" else lambda f: f, int(steps * share))
    before = {p: p.detach().clone() for p in model.parameters()}
    start = time.perf_counter()
    train()
    seconds = time.perf_counter() - start
    peak = processes.megabytes("VmHWM")
    moved = [(p.detach() - before.get(p, 0)).flatten() for p in model.parameters()]
    torch.save(torch.cat(moved), "moved.pt")
    return {"seconds": seconds, "MiB": peak, "replays": stoker.stats().replays}


def run_in_process(name: str, way: str, share: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        environment = {"STOKER_CACHE_DIR": f"{folder}/cache", "DDE_BACKEND": "pytorch"}
        arguments = ["--child", folder, name, way, str(share)]
        run = processes.in_process(*arguments, script=__file__, **environment)
        return run if isinstance(run, str) else run | {"moved": torch.load(f"{folder}/moved.pt")}


def measure(name: str, ways: list[str], share: float, rounds: int) -> Row:
    results: dict[str, list[Any]] = {way: [] for way in ("eager", *ways)}
    for _ in range(rounds):
        for way, runs in results.items():
            runs.append(run_in_process(name, way, share))
    row: Row = {}
    for way, runs in results.items():
        if errors := [run for run in runs if isinstance(run, str)]:
            row[f"{way} seconds"] = errors[0]
            continue
        for figure in ("seconds", "MiB", "replays"):
            row[f"{way} {figure}"] = float(min(run[figure] for run in runs))
        if isinstance(row["eager seconds"], float):
            expected = results["eager"][0]["moved"]
            distances = torch.stack([(run["moved"] - expected).norm() for run in runs])
            row[f"{way} distance"] = float(distances.max() / expected.norm())
    return row


def check(name: str, way: str, row: Row) -> None:
    """Puts the reason in place of each figure that fails."""
    distance = row.get(f"{way} distance")
    if isinstance(distance, float) and not distance < TOLERANCE:
        row[f"{way} distance"] = f"{distance:.2g}, and the limit is {TOLERANCE}"
    if row.get(f"{way} replays") == 0:
        row[f"{way} replays"] = "nothing was replayed"


def speed_table(rows: dict[str, Row], ways: list[str]) -> str:
    ratios = []
    for way in ways:
        ratios.append(Ratio(f"{way} speed-up", ("eager seconds",), f"{way} seconds"))
        ratios.append(Ratio(f"{way} memory", (f"{way} MiB",), "eager MiB"))
    table = markdown(rows, ratios, {"geometric mean": list(PROGRAMS)}, ["eager seconds"])
    return f"Speed and peak memory, as multiples of eager's ({machine()})\n\n{table}"


def check_table(rows: dict[str, Row], ways: list[str]) -> str:
    columns = [f"{way} {figure}" for way in ways for figure in ("replays", "distance")]
    table = markdown(rows, [], {}, columns)
    return f"Replays, and the distance from eager's weights over how far those moved\n\n{table}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=", ".join(PROGRAMS))
    parser.add_argument("--with", dest="way", choices=WAYS, help="by default, both")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each way; the best counts")
    parser.add_argument("--share", type=float, default=1.0, help="of each program's steps")
    parser.add_argument("--check", action="store_true", help="compare results, in a tenth as long")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in PROGRAMS]:
        parser.error(f"there is no program {unknown[0]!r}; choose from {', '.join(PROGRAMS)}")
    if args.rounds < 1 or not args.share > 0:
        parser.error("--rounds and --share must be positive")
    return args


def main() -> int:
    args = parse_arguments()
    ways = [args.way] if args.way else list(WAYS)
    share = args.share / 10 if args.check else args.share
    rows: dict[str, Row] = {}
    for name in args.names:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        rows[name] = measure(name, ways, share, args.rounds)
        if args.check:
            for way in ways:
                check(name, way, rows[name])
    print(check_table(rows, ways) if args.check else speed_table(rows, ways))
    return int(any(isinstance(value, str) for row in rows.values() for value in row.values()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        folder, name, way, share = sys.argv[2:]
        os.chdir(folder)
        # On a line of its own, whatever the library has printed.
        print("\n" + json.dumps(train_once(name, way, float(share))))
    else:
        sys.exit(main())
