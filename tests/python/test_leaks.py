"""Files and messages hold only what they need of the user's data and surroundings."""

import os
import struct
import warnings

import pytest
import torch
from replaying import compiled, same, warmed
from torch import nn

import stoker

SECRET = 735190482617


def numbers_in(contents, numbers):
    """Those int64s that are there, as bytes or as text."""

    def spellings(number):
        raw = struct.pack("<q", number)
        return raw, raw.hex().encode(), str(number).encode()

    return {n for n in numbers if any(spelling in contents for spelling in spellings(n))}


def make_table(rows=12):
    return SECRET + 1009 * torch.arange(rows * 6).view(rows, 6)


VIEWS = {
    "rows": lambda t: [t[2:5]],
    "a column": lambda t: [t[:, 1]],
    "one element": lambda t: [t[3, 4]],
    "every third row": lambda t: [t[::3]],
    "transposed": lambda t: [t.t()[1:3, 2:9]],
    "a diagonal": lambda t: [t.diagonal()],
    "broadcast": lambda t: [t[:, 2:3].expand(12, 5)],
    "sliding windows": lambda t: [t[:, 0].unfold(0, 4, 2)],
    "interleaved": lambda t: [t[:, 0], t[:, 4]],
    "crossing": lambda t: [t[:, 0], t[5]],
    "nested": lambda t: [t[:, :3], t[1:4, 1]],
    "as other elements": lambda t: [t[:, 1:2].view(torch.int32)],
    "listed columns": lambda t: [t[:, [4, 0, -1]]],
    "listed elements": lambda t: [t[[1, 7], [2, 3]]],
    "selected rows": lambda t: [t.index_select(0, torch.arange(3) ** 2)],
    "only the shape": lambda t: [torch.ones_like(t), t[0]],
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("kind", VIEWS)
def test_an_export_holds_only_what_the_step_reads(kind, inside, backend, tmp_path):
    table, take = make_table(), VIEWS[kind]
    views = take(table)

    def f(x):
        return tuple(view + x for view in (take(table) if inside else views))

    warmed(step := compiled(f, backend=backend), torch.tensor(1))
    stoker.export(step, tmp_path / "step")
    read = {n for view in views for n in view.contiguous().view(-1).view(torch.int64).tolist()}
    assert numbers_in((tmp_path / "step").read_bytes(), table.flatten().tolist()) <= read
    results = stoker.load(tmp_path / "step", backend=backend)(torch.tensor(5))
    same(results if isinstance(results, tuple) else (results,), f(torch.tensor(5)))


def test_an_export_is_no_larger_for_a_larger_table(tmp_path):
    table = make_table(100_000)
    warmed(step := compiled(lambda x: x + table[::10_000, 0] + table[-1, 2]), torch.tensor(1))
    stoker.export(step, tmp_path / "step")
    assert (tmp_path / "step").stat().st_size < 2000


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_parts_that_the_step_updates_go_on_and_go_back(backend, tmp_path):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("written", make_table())
            self.register_buffer("read", make_table() + 1)
            self.register_buffer("column", (make_table() + 2)[:, 3])

        def forward(self, x):
            self.written[1::4, :2] += x + self.read[0, :2]
            self.written[5, 1:].neg_()
            self.column.add_(x)
            return self.written[5].sum() + self.column

    model, behind, x = Counts(), Counts(), torch.tensor(7)
    step = stoker.compile(model, fullgraph=True, backend=backend)
    warmed(step, x)
    stoker.export(step, tmp_path / "step")
    unused = [*model.written[2:5].flatten(), model.written[1, 3]]
    unused += [*model.read[1:].flatten(), *(make_table() + 2)[:, 4]]
    assert not numbers_in((tmp_path / "step").read_bytes(), map(int, unused))

    for _ in range(3):
        loaded = stoker.load(tmp_path / "step", backend=backend)
        same(loaded(x), step(x))
        loaded.save(tmp_path / "step")
    assert set(loaded.state()) == {"written[1:10:4,0:2:1]", "written[5:6:1,1:6:1]", "column"}
    assert loaded.copy_to(behind) == ["read"]
    same(behind.state_dict(), model.state_dict())


def test_a_weight_that_is_read_in_pieces_keeps_its_name(tmp_path):
    layer = nn.Linear(2, 6, bias=False)
    f = torch.no_grad()(lambda x: sum(x @ part for part in layer.weight.chunk(3)))
    warmed(step := compiled(f), torch.ones(2))
    stoker.export(step, tmp_path / "step")
    same(stoker.load(tmp_path / "step").state(), {"layer.weight": layer.weight})


def test_a_view_that_cannot_be_cut_out_is_refused(tmp_path):
    table = make_table()
    overlapping = table.as_strided((4, 4), (6, 4))
    for f, sizes in (lambda x: x + overlapping, "4, 4"), (lambda x: table.diagonal().add_(x), "6"):
        warmed(step := compiled(f), torch.tensor(1))
        with pytest.raises(ValueError, match=rf"sizes \[{sizes}\] .* cannot be cut from"):
            stoker.export(step, tmp_path / "step")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The reference backend has no kernels, so each entry is a program."""
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    return lambda: [path.read_bytes() for path in tmp_path.glob("*.stoker")]


IDS = torch.tensor([SECRET, SECRET + 1])
READERS = {
    "a literal": lambda x: x * torch.tensor([SECRET, 5]),
    "a literal of one number": lambda x: x * torch.tensor(SECRET),
    "item": lambda x: x * IDS[0].item(),
    "int": lambda x: x * int(IDS[0]),
    "tolist": lambda x: x * IDS.tolist()[0],
    "a dictionary's key": lambda x: x * {SECRET: 2}[IDS[0].item()],
}


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("kind", READERS)
def test_the_cache_holds_no_program_with_a_tensors_values(kind, differentiable, cache):
    f, x = compiled(READERS[kind]), torch.ones(2, dtype=torch.float64, requires_grad=differentiable)
    for _ in range(6):
        y = f(x)
        if differentiable:
            y.sum().backward()
    assert f.stats().replays > 0
    assert not any(numbers_in(entry, [SECRET]) for entry in cache())
    assert not any(struct.pack("<d", SECRET) in entry for entry in cache())
    # These two are read inside the program, which so holds no value.
    assert kind in ("item", "int") or not cache()


def test_the_cache_holds_no_number_that_was_read_before_a_program_began(cache):
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    f = torch.compile(READERS["item"], backend="stoker", options={"backend": "reference"})
    with stoker.compiled_autograd(backend="reference") as scope:
        for _ in range(5):
            READERS["item"](x).sum().backward()
    assert scope.stats().replays > 0
    replays = stoker.stats().replays
    for _ in range(5):
        f(x.detach())
    assert stoker.stats().replays > replays
    assert not cache()


def test_an_ordinary_step_is_still_cached(cache):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters())

    def train(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(torch.where(x[:, :1] > 0, model(x), 0.5) / 3, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if loss.isfinite() and loss.item() < 100:
            optimizer.step()
        return loss.item()

    warmed(compiled(train), torch.randn(5, 3), torch.ones(5).long())
    assert len(cache()) == 1


def everything_shown(f, folder, calls):
    """Warnings, explain() and the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls()
    f.report(folder / "report.html")
    messages = [str(warning.message) for warning in caught]
    return "\n".join([*messages, f.explain(), (folder / "report.html").read_text()])


@pytest.mark.parametrize(
    "keep",
    [
        lambda value: value,
        lambda value: f"Bearer {value}",
        lambda value: value.encode(),
        lambda value: (1, value),
        lambda value: int(value),
        lambda value: {value: 1},
        lambda value: {value},
    ],
)
def test_messages_hold_no_values_of_environment_variables(keep, tmp_path, monkeypatch):
    settings, table = {}, {"918273645": 2, "546372819": 3}

    def scale(x):
        return x * len(str(settings["token"])) * table[os.environ["TOKEN"]]

    def calls():
        for value in table:
            monkeypatch.setenv("TOKEN", value)
            settings["token"] = keep(value)
            warmed(f, torch.ones(2))
            table[value] += 1
            warmed(f, torch.ones(2))

    f = stoker.compile(scale)
    text = everything_shown(f, tmp_path, calls)
    assert "`settings['token']` changed" in text
    assert "`table['$TOKEN']` changed from 2 to 3" in text
    assert not any(value in f.explain() for value in table)
    assert "546372819" not in text


SOURCE = """
def f(x, index):
    data = "/home/John Smith/data.csv"  # from /mnt/share/data, as https://example.org/a says
    y = x[index] / sizes[folder]
    if loud:
        y.data_ptr()
    return y
"""


def test_messages_hold_no_absolute_paths(tmp_path):
    (source := tmp_path / "model.py").write_text(SOURCE)
    names = {"folder": str(tmp_path), "sizes": {str(tmp_path): 2}, "loud": False}
    exec(compile(SOURCE, str(source), "exec"), names)
    f, x = stoker.compile(names["f"]), torch.ones(2)

    def calls():
        warmed(f, x, torch.tensor([1]))
        with pytest.raises(IndexError):
            f(x, torch.tensor([2]))
        names["sizes"][str(tmp_path)] = 3
        warmed(f, x, torch.tensor([1]))
        names["loud"] = True
        for _ in range(5):
            f(x, torch.tensor([1]))

    text = everything_shown(f, tmp_path, calls)
    for shown in ("(model.py:4)", "(model.py:6)", "`sizes['<path>']`", "https://example.org/a"):
        assert shown in text
    assert "x[index] / sizes[folder]" in text
    for hidden in (str(tmp_path), "/home", "Smith", "/mnt", os.path.dirname(torch.__file__)):
        assert hidden not in text


def test_an_export_holds_no_absolute_paths(tmp_path):
    tables = {str(tmp_path / "a"): torch.ones(2), str(tmp_path / "b"): torch.zeros(2)}
    warmed(step := compiled(lambda x: x + sum(tables.values())), torch.ones(2))
    stoker.export(step, tmp_path / "step")
    assert b"/" not in (tmp_path / "step").read_bytes()[64:]
    assert len(stoker.load(tmp_path / "step").state()) == 2
