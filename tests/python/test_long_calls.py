"""A recording is bounded: in its length, in its garbage, and in how often one is made."""

import gc
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from descending import Net, batch, counted, failure, make, matches_eager, state, train, under
from torch import nn

import stoker

once = under("compile")
# Far more steps than a recording takes before it gives up.
LONG = 70


@under("compile", "enable")
def test_lbfgs(serve):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=25, history_size=5)
    x, y = (each.double() for each in batch(32))

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    step = serve(lambda: optimizer.step(closure))
    for _ in range(3):
        yield step().item(), state(model)


@once
def test_an_epoch_with_a_scheduler(serve):
    model, optimizer = make()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    @serve
    def epoch():
        for _ in range(LONG):
            loss = train(model, optimizer, *batch())
            schedule.step()
        return loss

    for _ in range(2):
        yield epoch(), state(model), schedule.state_dict()["last_epoch"], schedule.get_last_lr()


@once
def test_a_scheduler_that_was_stepped_before_the_early_end(serve):
    model, optimizer = make()
    other = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(other, 0.5)

    @serve
    def epoch():
        other.step()
        schedule.step()
        for _ in range(LONG):
            train(model, optimizer, *batch())
        return schedule.get_last_lr()

    for _ in range(2):
        yield epoch(), state(model), schedule.last_epoch


@once
def test_warnings_before_and_after_the_early_end(serve):
    model, optimizer = make()

    @serve
    def epoch():
        for n in range(LONG):
            train(model, optimizer, *batch())
            if n % 10 == 0:
                warnings.warn(f"step {n}", stacklevel=1)
                torch.ones(1).var()

    for _ in range(2):
        yield epoch(), state(model), warnings.showwarning.__name__


@once
def test_catch_warnings_across_the_early_end(serve):
    model, optimizer = make()

    @serve
    def epoch():
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "step 2")
            for n in range(LONG):
                train(model, optimizer, *batch())
                warnings.warn(f"step {n}", stacklevel=1)
        warnings.warn("step 2 is heard again", stacklevel=1)
        return [str(each.message) for each in caught if each.category is UserWarning]

    for _ in range(2):
        filters = list(warnings.filters)
        yield epoch(), warnings.filters == filters


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("cpu"),
    "fork_rng": lambda: torch.random.fork_rng([]),
    "single thread": lambda: torch.autograd.set_multithreading_enabled(False),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_across_the_early_end(mode):
    def scenario(serve):
        model, log = Net(), []

        @serve
        def evaluate():
            with MODES[mode]():
                for _ in range(640):
                    y = model(batch()[0])
                    log.append(y.sum().item())
            return y, y.is_inference(), model(batch()[0])

        yield evaluate(), log, torch.autograd.is_multithreading_enabled()
        yield train(*make(model), *batch()), state(model)

    matches_eager(scenario, "compile")


@once
def test_generators_and_deferred_work_across_the_early_end(serve):
    model, optimizer = make()
    events = []

    def steps():
        try:
            for _ in range(LONG):
                yield train(model, optimizer, *batch())
        finally:
            stoker.defer(events.append, "closed")

    @serve
    def epoch():
        for loss in steps():
            stoker.defer(events.append, loss.item())

    for _ in range(2):
        yield epoch(), events, state(model)


@once
def test_a_graph_and_views_from_before_the_early_end(serve):
    model, optimizer = make()
    weight, totals = torch.randn(3, requires_grad=True), torch.zeros(4)

    @serve
    def epoch():
        pending, first = weight.sin(), totals[:2]
        for _ in range(LONG):
            first += train(model, optimizer, *batch())
        (pending * totals[:3]).sum().backward()

    for _ in range(2):
        yield epoch(), weight.grad, totals


@once
def test_an_error_after_the_early_end(serve):
    model, optimizer = make()

    @serve
    def epoch(bad):
        for n in range(LONG):
            x, y = batch()
            train(model, optimizer, x[:, :3] if n == bad else x, y)

    yield failure(epoch, LONG - 1), state(model)
    yield epoch(-1), state(model), gc.isenabled(), sys.gettrace()


@once
def test_an_early_end_in_the_backward_pass(serve):
    model, optimizer = make()
    log = []

    class Solver(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            for _ in range(1_500):
                log.append(None)
                grad = grad.neg().neg()
            return grad

    @serve
    def epoch():
        Solver.apply(model(batch()[0])).sum().backward()
        return [train(model, optimizer, *batch()) for _ in range(LONG)]

    yield epoch(), state(model), len(log)


@once
def test_an_early_end_in_a_compiled_function_that_another_calls(serve):
    model, optimizer = make()
    epoch = serve(lambda: [train(model, optimizer, *batch()) for _ in range(LONG)])
    fit = serve(lambda: [epoch() for _ in range(2)])
    yield fit(), state(model)


@pytest.mark.filterwarnings("ignore::stoker.EagerWarning")
def test_garbage_cycles_do_not_pile_up_in_a_recording():
    class Cycle:
        def __init__(self, x):
            # Eager collects as objects are made.
            self.me, self.held, self.others = self, x.repeat(1 << 19), [[] for _ in range(50)]

    def most_alive():
        alive, most = weakref.WeakSet(), 0
        for _ in range(200):
            alive.add(Cycle(torch.ones(1)))
            most = max(most, len(alive))
        return most

    assert stoker.compile(most_alive, backend="reference")() <= 2 * most_alive() < 200
    assert gc.isenabled()


@pytest.mark.parametrize("way", ["compile", "refused", "enable"])
def test_sizes_that_never_recur_cause_few_recordings(way):
    def scenario(serve):
        model, optimizer = make()
        step = serve(lambda x, y: train(model, optimizer, x, y))
        yield [step(*batch(rows)) for rows in range(2, 302)], state(model)

    assert matches_eager(scenario, way, replays=None).counts.recordings < 60


@pytest.mark.parametrize("way", ["compile", "refused", "enable"])
def test_a_number_that_never_recurs_soon_leads_to_the_calls_inside(way):
    def scenario(serve):
        model, optimizer = make()
        step = serve(lambda x, y, bins: train(model, optimizer, x * x.histc(bins + 1)[0], y))
        yield [step(*batch(), n) for n in range(200)], state(model)

    counts = matches_eager(scenario, way).counts
    assert counts.recordings < 60 and counts.inner_replays > 100


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("way", ["compile", "refused", "enable"])
def test_forwards_that_are_never_differentiated_cause_few_recordings(way, keeps):
    def scenario(serve):
        model, kept = Net(), []
        forward = serve(lambda x: model(x))
        for _ in range(300):
            kept = [*kept[: len(kept) * keeps], forward(batch()[0])]
        yield kept

    assert matches_eager(scenario, way, replays=None).counts.recordings < 40


@pytest.mark.parametrize("varying", ["number", "size"])
def test_the_dynamo_backend_stops_recording_and_says_so(varying):
    def function(x, scale):
        return torch.fft.rfft(x.sin(), len(x) + scale, 0).abs()

    torch._dynamo.reset()
    fast = torch.compile(function, backend="stoker", dynamic=True)
    with pytest.warns(stoker.EagerWarning), counted() as counts:
        for n in range(2, 402):
            args = (torch.randn(n, 3), 2) if varying == "size" else (torch.randn(5, 3), n)
            torch.testing.assert_close(fast(*args), function(*args))
    assert counts.recordings < 200


@pytest.mark.parametrize("way", ["compile", "enable"])
def test_replays_of_one_call_do_not_pay_for_recording_another_for_ever(way):
    def scenario(serve):
        model, lasting = Net(), torch.Generator().manual_seed(0)

        def sample(generator):
            with torch.no_grad():
                return model(torch.randn(6, 4, generator=generator))

        step = serve(lambda n: (sample(lasting), sample(torch.Generator().manual_seed(n))))
        yield [step(n) for n in range(200)]

    assert matches_eager(scenario, way).counts.recordings < 60
