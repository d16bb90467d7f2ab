"""Exported steps go on exactly as the originals do, and bad files and calls change nothing."""

import copy
import inspect
import itertools
import random
import struct
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stoker

FIXTURE = Path(__file__).parent / "fixtures" / "version1.stoker"


class Trainer:
    def __init__(self, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 3)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.step = stoker.compile(self.eager_step, fullgraph=True, **options)
        warm_up(self.step, *batch(0))

    def eager_step(self, x, y):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def batch(number):
    return (torch.arange(30.0) + number).sin().view(6, 5), (torch.arange(6) + number) % 3


def warm_up(step, *arguments):
    for _ in range(8):
        step(*arguments)
    assert step.stats().replays > 0, step.explain()


def snapshot(loaded):
    return {name: tensor.clone() for name, tensor in loaded.state().items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.stoker"


@pytest.fixture
def reload(path):
    def export_and_load(step):
        stoker.export(step, path)
        return stoker.load(path)

    return export_and_load


def test_training_goes_on_with_the_same_losses_across_saves(reload, path):
    trainer = Trainer()
    trainer.optimizer.param_groups[0]["lr"] = 0.02
    loaded = reload(trainer.step)
    assert loaded.hyperparameters()["optimizer.0.lr"] == 0.02
    for number in range(1, 7):
        if number == 3:
            trainer.optimizer.param_groups[0].update(lr=0.05, betas=(0.5, 0.999))
            loaded.set_learning_rate(0.05)
            loaded.set_hyperparameter("optimizer.0.beta1", 0.5)
            loaded.save(path)
            loaded = stoker.load(path)
        assert loaded(*batch(number)).item() == pytest.approx(trainer.step(*batch(number)), 1e-5)


def test_weights_go_back_into_a_module(reload):
    trainer = Trainer()
    behind = copy.deepcopy(trainer.model)
    loaded = reload(trainer.step)
    loaded(*batch(1))
    trainer.step(*batch(1))
    assert loaded.copy_to(behind) == []
    torch.testing.assert_close(behind.state_dict(), trainer.model.state_dict())

    before = copy.deepcopy(behind.state_dict())
    behind[4] = nn.Linear(8, 4)
    loaded(*batch(2))
    with pytest.raises(ValueError, match=r"has sizes \[3\], but '4.bias' has \[4\]"):
        loaded.copy_to(behind)
    assert torch.equal(behind[0].weight, before["0.weight"])


def test_tied_weights_and_modules_with_like_names(reload):
    student, teacher = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    for model in (student, teacher):
        model[1].weight = model[0].weight
    step = stoker.compile(torch.no_grad()(lambda x: student(x) - teacher(x)), fullgraph=True)
    warm_up(step, torch.ones(2))
    loaded = reload(step)
    with pytest.raises(ValueError, match="give the prefix"):
        loaded.copy_to(student)
    assert loaded.copy_to(student, "teacher") == []
    torch.testing.assert_close(student.state_dict(), teacher.state_dict())


def test_wrong_calls_change_nothing():
    loaded, untouched = stoker.load(FIXTURE), stoker.load(FIXTURE)
    x, y = batch(1)
    for arguments, error, message in [
        ((x,), ValueError, "takes 2 tensors, not 1"),
        ((x[:4], y), ValueError, r"Float \[6, 5\] as argument 0, not Float \[4, 5\]"),
        ((x, y.int()), ValueError, r"argument 1, not Int"),
        ((x.to_sparse(), y), ValueError, "dense CPU tensor"),
        ((x, [1]), TypeError, "argument 1, not list"),
        ((x, y + 7), RuntimeError, r"changed nothing.*test_export\.py:\d+"),
    ]:
        with pytest.raises(error, match=message):
            loaded(*arguments)
    with pytest.raises(ValueError, match=r"'lr' is not among .*optimizer\.0\.lr"):
        loaded.set_hyperparameter("lr", 1)
    with pytest.raises(ValueError, match="finite"):
        loaded.set_learning_rate(float("nan"))
    assert loaded(x.t().contiguous().t(), y) == untouched(x, y)
    torch.testing.assert_close(snapshot(loaded), snapshot(untouched), rtol=0, atol=0)


def test_arguments_are_mutated_and_results_are_their_own(reload):
    def halve(x):
        x[1:].mul_(0.5)
        return x.t(), x.sum()

    step = stoker.compile(halve, fullgraph=True)
    warm_up(step, torch.ones(2, 6)[:, ::2])
    x, expected = torch.ones(2, 3), torch.ones(2, 3)
    torch.testing.assert_close(reload(step)(x), halve(expected))
    assert torch.equal(x, expected)
    assert x._version > 0


@pytest.mark.parametrize(
    "split",
    [
        lambda t: (t[:, :-1], t[:, 1:]),
        lambda t: (t, t.detach()),
        lambda t: (t[:1].expand(2, 4), t + 1),
    ],
)
def test_arguments_that_shared_memory_must_still_agree(split, reload):
    step = stoker.compile(lambda a, b: a * 10 + b, fullgraph=True)
    warm_up(step, *split(torch.randn(2, 4)))
    loaded = reload(step)
    a, b = (part.clone() for part in split(torch.randn(2, 4)))
    torch.testing.assert_close(loaded(a, b), a * 10 + b)
    with pytest.raises(RuntimeError, match="shared memory"):
        loaded(torch.randn_like(a), b)


def test_gradients_that_accumulate_and_replaced_data_are_state(reload):
    weight = nn.Parameter(torch.ones(3))

    def accumulate(x):
        (weight * x).sum().backward()
        weight.data = weight.data - 0.1 * weight.grad
        return weight.detach().clone()

    step = stoker.compile(accumulate, fullgraph=True)
    warm_up(step, torch.ones(3))
    loaded = reload(step)
    assert set(loaded.state()) == {"weight", "weight.grad"}
    for x in torch.randn(3, 3):
        torch.testing.assert_close(loaded(x), step(x))


def test_what_cannot_be_exported_says_why_and_keeps_the_old_file(path):
    path.write_text("old")
    with pytest.raises(TypeError, match=r"stoker\.compile"):
        stoker.export(print, path)
    forward = stoker.compile(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no compiled program"):
        stoker.export(forward, path)
    for _ in range(5):
        forward(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="need gradients"):
        stoker.export(forward, path)
    with pytest.raises(FileNotFoundError, match="missing"):
        stoker.load(FIXTURE).save(path.parent / "missing" / "step")
    (path.parent / "folder").mkdir()
    with pytest.raises(IsADirectoryError, match="folder"):
        stoker.load(FIXTURE).save(path.parent / "folder")
    assert path.read_text() == "old"
    assert sorted(each.name for each in path.parent.iterdir()) == ["folder", path.name]


def assign_weights(trainer):
    trainer.model.load_state_dict(copy.deepcopy(trainer.model.state_dict()), assign=True)


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (assign_weights, r"self\.model\.0\.weight"),
        (lambda t: setattr(t.model[1], "running_var", torch.ones(8)), r"model\.1\.running_var"),
        (lambda t: setattr(t, "model", copy.deepcopy(t.model)), r"self\.model\.0\.weight"),
        (lambda t: setattr(t, "optimizer", copy.deepcopy(t.optimizer)), r"self\.optimizer"),
    ],
)
def test_state_that_the_step_no_longer_reaches_is_not_exported(change, name, as_argument, path):
    trainer = Trainer(backend="reference")
    step = trainer.step
    if as_argument:
        step = stoker.compile(Trainer.eager_step, fullgraph=True, backend="reference")
        warm_up(step, trainer, *batch(0))
    stoker.export(step, path)
    change(trainer)
    with pytest.raises(ValueError, match=f"{name}` was replaced.*replays again"):
        stoker.export(step, path)


def test_replaced_weights_are_exported_once_the_step_replays_again(reload):
    model = nn.Linear(1, 1, bias=False)
    step = stoker.compile(torch.no_grad()(lambda x: model(x)), fullgraph=True)
    warm_up(step, torch.ones(1))
    model.load_state_dict({"weight": torch.tensor([[42.0]])}, assign=True)
    warm_up(step, torch.ones(1))
    assert reload(step)(torch.ones(1)) == 42


def test_a_second_path_to_a_module_counts_too(path):
    student = teacher = nn.Linear(2, 2)
    step = stoker.compile(torch.no_grad()(lambda x: student(x) - teacher(x)), fullgraph=True)
    warm_up(step, torch.ones(2))
    teacher = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="`teacher` was replaced"):
        stoker.export(step, path)


def test_damaged_and_newer_files_name_the_cause(path):
    sound = FIXTURE.read_bytes()

    def flipped(at):
        return sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]

    for contents, message in [
        (b"", "not a stoker export file"),
        (b"PK\3\4" + sound, "not a stoker export file"),
        (sound[:30], "truncated"),
        (sound[:-1], "truncated"),
        (sound + b"\0", "longer than its header says"),
        (sound[:8] + struct.pack("<Q", 3) + sound[16:], "version 3.*upgrade"),
        (sound[:16] + struct.pack("<Q", 2**64 - 1) + sound[24:], "truncated"),
        (flipped(70), "manifest is damaged"),
        (flipped(sound.index(b"\nreturn")), "graph is damaged"),
        (flipped(len(sound) - 1), "data is damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
            stoker.load(path)
    with pytest.raises(FileNotFoundError, match="missing"):
        stoker.load(path.parent / "missing")
    with pytest.raises(ValueError, match="not a regular file"):
        stoker.load(path.parent)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_version_1_file_still_trains(backend):
    """The file is `Trainer().step` as the first release exported it. Never make it anew."""
    loaded = stoker.load(FIXTURE, backend=backend)
    losses = [loaded(*batch(number)).item() for number in range(1, 4)]
    assert losses == pytest.approx([1.247000, 1.222325, 1.044853], 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_version_1_transformer_opens_whole(backend, path):
    """Commit b07778a wrote the file, and computed these numbers. Never make it anew."""
    loaded = stoker.load(FIXTURE.with_name("version1_b07778a.stoker"), backend=backend)
    sums = [tensor.double().abs().sum().item() for tensor in loaded.state().values()]
    assert (len(sums), sum(sums)) == (79, pytest.approx(271.80597939388787, 1e-12))
    assert list(loaded.hyperparameters().values()) == [0.9, 0.999, 1e-8, 0.01, 0.01]
    for number, loss in enumerate([2.552596, 2.421636, 2.231299], 1):
        tokens = (torch.arange(21).square() + number).remainder(11).view(3, 7)
        assert loaded(tokens[:, :-1], tokens[:, 1:]).item() == pytest.approx(loss, 1e-5)
        loaded.save(path)
        loaded = stoker.load(path, backend=backend)


@torch.library.custom_op("fixtures::shift", mutates_args=())
def shift(x: torch.Tensor, way: str) -> torch.Tensor:
    return x + 1 if way == "up" else x - 1


def many_calls(x):
    index, square = torch.tensor([2, 0, 0]), x @ x.t() + torch.eye(3)
    torch._assert_async(x.isfinite().all(), "not finite")
    return (
        shift(x, "up"),
        torch.ops.prims.cbrt(x),
        torch.linalg.eigvalsh(square, "U"),
        torch.linalg.svdvals(x),
        torch.linalg.qr(square, "r").R.abs(),
        torch.linalg.lstsq(square, x, driver="gelsd").solution,
        torch.linalg.cholesky(square),
        torch.fft.rfft(x, norm="ortho").abs(),
        torch.searchsorted(x[0].sort().values, x[1], side="right"),
        x.clone().scatter_reduce_(0, index.expand(3, 3), x, "prod"),
        x.index_reduce(0, index, x, "amax"),
        torch.segment_reduce(x, "max", lengths=torch.tensor([1, 2])),
        x.quantile(0.3, interpolation="nearest"),
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_the_ops_that_a_version_1_file_calls_are_allowed():
    """The file is `many_calls` as the first release exported it. Never make it anew."""
    x = torch.arange(9.0).square().sin().view(3, 3)
    loaded = stoker.load(FIXTURE.with_name("version1_calls.stoker"))
    torch.testing.assert_close(loaded(x), many_calls(x))


def scheduled(make_scheduler):
    torch.manual_seed(0)
    model = nn.Linear(5, 3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = make_scheduler(optimizer)

    @stoker.compile(fullgraph=True, backend="reference")
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    warm_up(step, *batch(0))
    return step, optimizer.param_groups[0]


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=100),
    "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1.0, (n + 1) / 14)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_loaded_step_follows_its_schedule_across_saves(name, reload, path):
    step, group = scheduled(SCHEDULES[name])
    loaded = reload(step)
    for number in range(1, 13):
        if number == 4:
            loaded.save(path)
            loaded = stoker.load(path)
        torch.testing.assert_close(loaded(*batch(number)), step(*batch(number)))
        assert loaded.hyperparameters()["optimizer.0.lr"] == pytest.approx(group["lr"], 1e-12)


def test_a_schedule_goes_on_from_the_rate_that_is_set(reload):
    step, group = scheduled(lambda o: lr_scheduler.ExponentialLR(o, 0.9))
    loaded = reload(step)
    loaded.set_learning_rate(0.2)
    group["lr"] = 0.2
    for number in range(1, 5):
        torch.testing.assert_close(loaded(*batch(number)), step(*batch(number)))
    assert loaded.hyperparameters()["optimizer.0.lr"] == pytest.approx(0.2 * 0.9**4)


def test_a_loaded_step_counts_and_averages_across_saves(reload, path):
    state = {"count": 0, "mean": 0.0}

    @stoker.compile(fullgraph=True)
    def step(x):
        state["count"] += 1
        state["mean"] += (x.sum().item() - state["mean"]) / state["count"]
        return x * (state["count"] % 5) - state["mean"]

    for number in range(8):
        step(batch(number)[0])
    loaded = reload(step)
    for number in range(8, 16):
        if number == 11:
            loaded.save(path)
            loaded = stoker.load(path)
        torch.testing.assert_close(loaded(batch(number)[0]), step(batch(number)[0]))


HOST_CALLS = {
    "print": lambda x, numbers: print(x.sum().item()),
    "draw": lambda x, numbers: x * random.random(),
    "next": lambda x, numbers: x * next(numbers),
}


@pytest.mark.parametrize("name", HOST_CALLS)
def test_a_host_call_is_refused_by_its_line(name, path):
    call, numbers = HOST_CALLS[name], itertools.count()
    warm_up(step := stoker.compile(lambda x: call(x, numbers), fullgraph=True), torch.ones(2))
    line = call.__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf"host call.*test_export\.py:{line}\b"):
        stoker.export(step, path)
    assert not path.exists()


def test_a_branch_on_a_counter_that_goes_the_other_way_raises_by_its_line(reload):
    state, total = {"count": 0}, torch.zeros(2)

    def accumulate(x):
        state["count"] += 1
        total.add_(x * state["count"])
        return total * 2 if state["count"] <= 10 else total * 3

    warm_up(step := stoker.compile(accumulate, fullgraph=True), x := torch.ones(2))
    loaded = reload(step)
    for _ in range(2):
        torch.testing.assert_close(loaded(x), step(x))
    before, line = snapshot(loaded), inspect.getsourcelines(accumulate)[1] + 3
    with pytest.raises(RuntimeError, match=rf"does not hold.*test_export\.py:{line}\b"):
        loaded(x)
    torch.testing.assert_close(snapshot(loaded), before, rtol=0, atol=0)
