"""Sparse tensors replay: a graph's adjacency, and the gradients of embeddings."""

import pytest
import torch
from torch import nn

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

STEPS = 16
SETTLED = 12


def parts_of(tensor):
    """All that can be seen of a tensor, without coalescing it."""
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return [tensor.stride(), tensor.clone()]
    if tensor.is_sparse:
        parts = [tensor.is_coalesced(), tensor._indices().clone(), tensor._values().clone()]
    elif tensor.layout == torch.sparse_csr:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values().clone()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values().clone()]
    return [tuple(tensor.shape), *parts]


def replays_as_eager(scenario, **options):
    """`scenario` takes a `compile` function, and returns a function of the step's number."""
    compiled = []

    def compile_(function):
        compiled.append(stoker.compile(function, fullgraph=True, **options))
        return compiled[-1]

    def observe(compile_):
        torch.manual_seed(0)
        call = scenario(compile_)
        for number in range(STEPS):
            before = [function.stats().replays for function in compiled]
            yield [parts_of(tensor) for tensor in call(number)]
            for function, replays in zip(compiled, before, strict=True):
                assert number < SETTLED or function.stats().replays > replays, function.explain()

    expected = list(observe(lambda function: function))
    torch.testing.assert_close(list(observe(compile_)), expected, rtol=1e-4, atol=1e-5)
    return compiled[0]


def adjacency(layout, nodes=12, edges=30):
    entries = torch.sparse_coo_tensor(
        torch.randint(nodes, (2, edges)), torch.rand(edges) / 2, (nodes, nodes)
    )
    return {
        "coo": lambda: entries,
        "coalesced": entries.coalesce,
        "csr": entries.to_sparse_csr,
    }[layout]()


def graph_step(compile_, product):
    model = nn.ModuleList([nn.Linear(5, 6), nn.Linear(6, 3)])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    @compile_
    def step(x, *graph):
        optimizer.zero_grad()
        hidden = product(*graph, model[0](x)).tanh()
        loss = product(*graph, model[1](hidden)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach(), model[0].weight.grad

    return step


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "spmm": torch.spmm,
    "matmul": lambda a, x: a @ x,
    "addmm": lambda a, x: torch.addmm(x, a, x, beta=0.5, alpha=0.25),
}


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_an_adjacency_that_is_state(layout, product):
    def scenario(compile_):
        graph = adjacency(layout)
        step = graph_step(compile_, lambda x: product(graph, x))

        def call(number):
            if number == STEPS - 2:
                (graph._values() if graph.is_sparse else graph.values()).neg_()
            return step(torch.randn(12, 5))

        return call

    replays_as_eager(scenario)


@pytest.mark.parametrize("layout", ["coo", "coalesced", "csr"])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_graphs_of_any_size_as_arguments(layout, product):
    def scenario(compile_):
        step = graph_step(compile_, product)
        return lambda i: step(torch.randn(13 + i, 5), adjacency(layout, 13 + i, 100 + 7 * i))

    replays_as_eager(scenario)


def test_an_adjacency_that_the_step_makes_from_edges():
    def product(edges, x):
        weights = torch.full((edges.size(1),), 0.2)
        return torch.sparse_coo_tensor(edges, weights, (len(x), len(x))) @ x

    def scenario(compile_):
        step = graph_step(compile_, product)
        return lambda i: step(torch.randn(13 + i, 5), torch.randint(13 + i, (2, 100 + 7 * i)))

    replays_as_eager(scenario)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_learnt_weights_of_edges(layout):
    def scenario(compile_):
        pattern = adjacency("coalesced" if layout == "coo" else layout)
        weights = nn.Parameter(torch.rand(pattern._nnz()))
        if layout == "coo":
            make, indices = torch.sparse_coo_tensor, [pattern.indices()]
        else:
            make, indices = torch.sparse_csr_tensor, [pattern.crow_indices(), pattern.col_indices()]

        @compile_
        def step(x):
            weights.grad = None
            graph = make(*indices, weights.sigmoid(), (12, 12))
            torch.sparse.mm(graph, x).square().sum().backward()
            return (weights.grad,)

        return lambda _: step(torch.randn(12, 4))

    replays_as_eager(scenario)


OPTIMIZERS = [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad]
LOOKUPS = {
    "once": (lambda: nn.Embedding(40, 4, sparse=True), lambda table, ids: table(ids)),
    "padded": (lambda: nn.Embedding(40, 4, 3, sparse=True), lambda table, ids: table(ids)),
    "twice": (lambda: nn.Embedding(40, 4, sparse=True), lambda t, ids: t(ids) * t(ids.flip(0))),
    "bags": (lambda: nn.EmbeddingBag(40, 4, sparse=True), lambda table, ids: table(ids)),
}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("make_table", "look_up"), LOOKUPS.values(), ids=LOOKUPS)
def test_sparse_gradients(make_optimizer, make_table, look_up):
    def scenario(compile_):
        table = make_table()
        optimizer = make_optimizer(table.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @compile_
        def step(ids):
            optimizer.zero_grad()
            look_up(table, ids).sin().sum().backward()
            optimizer.step()

        def call(number):
            step(torch.randint(40, (7 + number, 5)))
            schedule.step()
            return table.weight, table.weight.grad

        return call

    replays_as_eager(scenario)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_compiled_forward(layout):
    def scenario(compile_):
        table = nn.Embedding(30, 3, sparse=True)
        forward = compile_(lambda graph, ids: torch.sparse.mm(graph, table(ids)).tanh())

        def call(i):
            table.zero_grad()
            y = forward(adjacency(layout, 13 + i, 50 + 7 * i), torch.randint(30, (13 + i,)))
            y.sum().backward()
            return y, table.weight.grad

        return call

    replays_as_eager(scenario)


def test_a_write_to_a_saved_adjacency_fails_the_backward_pass():
    graph, x = adjacency("coo"), torch.ones(12, 2, requires_grad=True)
    forward = stoker.compile(lambda x: torch.sparse.mm(graph, x.exp()))
    for _ in range(4):
        forward(x).sum().backward()
    replays = forward.stats().replays
    y = forward(x)
    assert forward.stats().replays == replays + 1
    graph.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_sparse_gradient_that_is_cleared_in_place():
    def scenario(compile_):
        table = nn.Embedding(9, 2, sparse=True)

        @compile_
        def step(ids):
            table.zero_grad(set_to_none=False)
            table(ids).square().sum().backward()

        table(torch.tensor([1])).sum().backward()
        grad = table.weight.grad
        return lambda number: step(torch.randint(9, (4 + number,))) or [grad]

    replays_as_eager(scenario)


@pytest.mark.parametrize("layout", ["coo", "coalesced", "csr"])
def test_other_ops_and_sparse_results(layout):
    def scenario(compile_):
        @compile_
        def f(a, x):
            results = [
                a,
                a * 2,
                -a.t(),
                a.double(),
                a + a,
                a.to_dense(),
                x + a,
                x.relu().to_sparse(),
            ]
            return [*results, a.sum(), x.sparse_mask(a), x.sum() * a._nnz() if len(x) > 50 else x]

        return lambda i: f(adjacency(layout, edges=40 + 9 * i), torch.randn(12, 12))

    replays_as_eager(scenario)


@pytest.mark.parametrize("layout", ["coalesced", "csr"])
def test_an_argument_that_is_scaled_in_place(layout):
    def scenario(compile_):
        f = compile_(lambda a: a.mul_(2).neg_() is None)
        return lambda i: f(a := adjacency(layout, edges=40 + 9 * i)) or [a]

    replays_as_eager(scenario)


def test_the_number_of_entries_is_never_stale():
    f = stoker.compile(lambda a: a.to_dense() / a._nnz() * a.is_coalesced())
    for edges in (5, 5, 5, 6, 7, 8, 9, 9, 9, 5):
        for a in (adjacency("coo", edges=edges), adjacency("coalesced", 400, edges)):
            torch.testing.assert_close(f(a), a.to_dense() / a._nnz() * a.is_coalesced())
    assert f.stats().replays > 0


def test_an_error_is_eagers():
    f = stoker.compile(torch.sparse.mm)
    for _ in range(4):
        f(adjacency("coo"), torch.ones(12, 2))
    assert f.stats().replays > 0
    broken = adjacency("coo")
    broken._indices()[1, 0] = 99
    with pytest.raises(RuntimeError, match="index out of column bound"):
        f(broken, torch.ones(12, 2))


def test_sizes_that_follow_from_the_indices_are_refused():
    f = stoker.compile(lambda i: torch.sparse_coo_tensor(i, i[0] + 1.0).to_dense(), fullgraph=True)
    with pytest.raises(stoker.Unsupported, match="sizes follow from its indices"):
        f(torch.tensor([[0, 2]]))


def test_export(tmp_path):
    graph, table = adjacency("csr"), nn.Embedding(30, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)

    @stoker.compile(fullgraph=True)
    def step(ids):
        optimizer.zero_grad()
        loss = (graph @ table(ids)).square().sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(STEPS):
        step(torch.randint(30, (12,)))
    stoker.export(step, tmp_path / "step")
    loaded = stoker.load(tmp_path / "step")
    assert "graph.crow_indices" in loaded.state()
    for ids in torch.randint(30, (3, 12)):
        assert loaded(ids).item() == pytest.approx(step(ids), 1e-5)


@pytest.mark.parametrize("is_coalesced", [False, True])
def test_a_tensor_without_entries_is_coalesced_as_in_eager(is_coalesced):
    def scenario(compile_):
        f = compile_(lambda a: (a.t(), a * 2))
        return lambda _: f(torch.zeros(3, 3).to_sparse()._coalesced_(is_coalesced))

    replays_as_eager(scenario)
