"""A file keeps its step's symbols: it trains on any batch in its range, and refuses the others."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stoker

FIXTURES = Path(__file__).parent / "fixtures"
LEARNING = (21, 33, 27, 39, 45, 29, 51)


@pytest.fixture
def reload(tmp_path):
    def export_and_load(step, **options):
        assert step.stats().replays > 0, step.explain()
        stoker.export(step, tmp_path / "step")
        stoker.load(tmp_path / "step").save(tmp_path / "again")
        return stoker.load(tmp_path / "again", **options)

    return export_and_load


def language_step(**options):
    """Shifted views of one batch, a table of positions, a mask, and a length in Python."""
    torch.manual_seed(0)
    words, positions, head = nn.Embedding(11, 6), nn.Embedding(64, 6), nn.Linear(6, 11)
    optimizer = torch.optim.AdamW(nn.ModuleList([words, positions, head]).parameters(), 0.01)

    @stoker.compile(fullgraph=True, **options)
    def step(x, y):
        optimizer.zero_grad()
        hidden = F.dropout(words(x) + positions.weight[: x.size(1)], 0.25)
        kept = y != 0
        loss = F.cross_entropy(head(hidden[kept]), y[kept]) * x.size(1) ** 0.25
        loss.backward()
        optimizer.step()
        return loss.item()

    for length in LEARNING:
        step(*shifted(length))
    return step


def shifted(length):
    tokens = (torch.arange(3 * (length + 1)) * 7).remainder(11).view(3, -1)
    return tokens[:, :-1], tokens[:, 1:]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_loaded_step_trains_on_sizes_that_it_never_saw(reload, backend):
    step = language_step(backend=backend)
    loaded = reload(step, backend=backend)
    for length in (23, 5, 63):
        x, y = shifted(length)
        assert loaded(x.clone(), y.clone()).item() == pytest.approx(step(x, y), 1e-5)
    assert "s0: size 1 of argument 0" in loaded.explain()
    assert "Part 2" in loaded.explain()


def test_sizes_outside_the_range_change_nothing():
    loaded, untouched = (stoker.load(FIXTURES / "version2.stoker") for _ in range(2))
    x, y = shifted(9)
    for arguments, error, message in [
        (shifted(65), ValueError, "needs s0 <= 64, where s0 is size 1 of argument 0, here 65"),
        (shifted(1), ValueError, "needs s0 >= 2, where s0 is size 1 of argument 0, here 1"),
        ((x, y[:, 1:]), ValueError, r"Long \[3, s0\] as argument 1, not Long \[3, 8\], where s0"),
        ((x[:2], y[:2]), ValueError, r"\[3, s0\] as argument 0, not Long \[2, 9\]"),
        ((x * 0, y * 0), RuntimeError, r"changed nothing: aten::nonzero gave the size s\d+ = 0"),
    ]:
        with pytest.raises(error, match=message):
            loaded(*arguments)
    assert loaded(x, y) == untouched(x, y)
    torch.testing.assert_close(loaded.state(), untouched.state(), rtol=0, atol=0)


def test_a_branch_on_a_size_bounds_the_range(reload):
    step = stoker.compile(lambda x: x[::2] * len(x) if len(x) > 20 else -x, fullgraph=True)
    for n in LEARNING:
        step(torch.ones(n))
    loaded = reload(step)
    x = torch.arange(70.0)
    assert torch.equal(loaded(x), x[::2] * 70)
    with pytest.raises(ValueError, match="needs s0 >= 21"):
        loaded(x[:20])
    with pytest.raises(ValueError, match=r"needs s0 <= \d+"):
        loaded(torch.ones(1).expand(2**60))


def test_a_counter_that_is_a_size_goes_on_counting(reload):
    state = {"seen": 2}

    @stoker.compile(fullgraph=True)
    def step(x):
        state["seen"] += 1
        return x[: state["seen"]].cumsum(0)

    x = torch.arange(16.0)
    for _ in range(8):
        step(x)
    loaded = reload(step)
    for _ in range(4):
        assert torch.equal(loaded(x), step(x))


def test_the_program_for_all_sizes_is_preferred_to_the_latest(reload):
    model = nn.Linear(5, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @stoker.compile(fullgraph=True)
    def step(x, scale):
        optimizer.zero_grad()
        loss = model(x).square().mean() * {"low": 0.5, "high": 2.0}[scale]
        loss.backward()
        optimizer.step()
        return loss.item()

    for n in (*LEARNING, 1, 1, 1):
        step(torch.ones(n, 5), "low")
    x = torch.ones(8, 5)
    assert reload(step)(x).item() == pytest.approx(step(x, "low"), 1e-5)

    # No program does this work for all sizes.
    for _ in range(4):
        step(x[:1], "high")
    assert reload(step)(x[:1]).item() == pytest.approx(step(x[:1], "high"), 1e-5)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_version_2_file_still_trains(backend):
    """The file is `language_step()` as this format first held it. Never make it anew."""
    loaded = stoker.load(FIXTURES / "version2.stoker", backend=backend)
    losses = [loaded(*shifted(length)).item() for length in (23, 5, 60)]
    assert losses == pytest.approx([4.580375, 3.323015, 5.623005], 1e-4)
