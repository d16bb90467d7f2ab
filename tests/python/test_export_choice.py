"""A file does what the step's next calls would, or the export is refused by its cause."""

import copy
import dataclasses
import functools
import itertools
import logging
import types

import pytest
import torch
from replaying import compiled, same, warmed
from torch import nn

import stoker

X = torch.arange(12.0).sin().view(4, 3)


@pytest.fixture
def reload(tmp_path):
    def export_and_load(step):
        assert step.stats().replays > 0, step.explain()
        stoker.export(step, tmp_path / "step")
        return stoker.load(tmp_path / "step", backend="reference")

    return export_and_load


@pytest.fixture
def goes_on(reload):
    def check(step, **keywords):
        loaded = reload(step)
        same([loaded(X) for _ in range(3)], [step(X, **keywords) for _ in range(3)])

    return check


@pytest.fixture
def refused(reload, tmp_path):
    def check(step, message):
        (tmp_path / "step").unlink(missing_ok=True)
        with pytest.raises(ValueError, match=f"cannot export the step: .*{message}"):
            reload(step)
        assert not (tmp_path / "step").exists()

    return check


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)
        self.scale = 1.0
        self.losses = []
        self.count = 0

    def loss(self, x):
        return self.model(x).square().mean() * self.scale

    def accumulate(self, x, update=False):
        (loss := self.loss(x)).backward()
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def train(self, x):
        self.optimizer.zero_grad()
        (loss := self.loss(x)).backward()
        self.optimizer.step()
        return loss.detach()

    def train_or_evaluate(self, x, train=True):
        if train and self.model.training and torch.is_grad_enabled():
            return self.train(x)
        with torch.no_grad():
            return self.loss(x)

    def log(self, loss):
        self.count += 1
        self.losses.append(float(loss))

    def anneal(self):
        self.count += 1
        if self.count % 1000 == 0:
            self.scale *= 0.5


@pytest.mark.parametrize("evaluations", [1, 5])
@pytest.mark.parametrize("by_mode", [False, True])
def test_evaluations_in_between_leave_the_training_step(evaluations, by_mode, goes_on):
    trainer = Trainer()
    step = compiled(trainer.train_or_evaluate)
    for _ in range(3):
        for _ in range(5):
            step(X)
        trainer.model.train(by_mode)
        with torch.set_grad_enabled(not by_mode):
            for _ in range(evaluations):
                step(X)
        trainer.model.train()
    goes_on(step)


def test_an_argument_that_chose_an_evaluation_is_refused(refused, goes_on):
    step = compiled(Trainer().train_or_evaluate)
    warmed(step, X, train=True)
    warmed(step, X, train=False)
    refused(step, "arguments .* choose between programs")
    for _ in range(10):
        step(X, train=True)
    goes_on(step, train=True)


def test_modes_count_once_they_vary_or_the_function_asks(refused, goes_on):
    model = nn.Linear(3, 1)
    with torch.no_grad():
        warmed(plain := compiled(lambda x: model(x)), X)
        warmed(asks := compiled(Trainer().train_or_evaluate), X)
    goes_on(plain)
    refused(asks, "asks which modes are on, and grad mode came on")
    with torch.autocast("cpu"):
        warmed(step := compiled(Trainer().train), X)
    step(X)
    refused(step, "autocast changed|dispatch keys changed")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.model.eval(), r"`self\.model\.1\.training` changed from True to False"),
        (lambda t: setattr(t, "scale", 2.0), r"`self\.scale` changed from 1\.0 to 2\.0"),
        (lambda t: t.model[0].requires_grad_(False), r"self\.model\.0\.\w+.*requires_grad"),
        (lambda t: t.model.append(nn.Tanh()), r"self\.model.*got other items"),
        (lambda t: t.model[0].register_forward_hook(lambda *_: X), "_forward_hooks"),
        (lambda t: t.model[0].bias.register_hook(torch.neg), r"0\.bias.*hooks"),
        (
            lambda t: t.optimizer.param_groups[0].update(momentum=0.9),
            r"\['momentum'\]` was replaced",
        ),
    ],
)
def test_state_that_changed_since_the_last_call_is_refused(change, message, refused, goes_on):
    trainer = Trainer()
    warmed(step := compiled(trainer.train), X)
    change(trainer)
    refused(step, message)
    warmed(step, X)
    goes_on(step)


def test_gradients_that_the_step_drops_may_be_cleared_first(goes_on):
    trainer = Trainer()
    warmed(step := compiled(trainer.train), X)
    trainer.model.zero_grad()
    goes_on(step)


def test_an_argument_is_fixed_at_its_latest_value(goes_on):
    step = compiled(lambda x, scale: x * scale)
    warmed(step, X, scale=2)
    warmed(step, X, scale=3)
    goes_on(step, scale=3)


def test_an_argument_that_varies_is_refused(refused):
    step = compiled(lambda x, number: x * min(1.0, number / 100))
    for number in range(10):
        step(X, number)
    refused(step, "`number`")


def test_batches_of_another_size_do_not_count(goes_on):
    step = compiled(Trainer().train)
    for size in [4, 4, 4, 4, 2] * 3 + [4, 3]:
        step(X[:size])
    goes_on(step)


@pytest.mark.parametrize("by", ["argument", "attribute", "tensor"])
@pytest.mark.parametrize(("period", "calls"), [(2, 12), (4, 16), (4, 17), (4, 19), (12, 20)])
def test_half_of_an_accumulation_is_refused(by, period, calls, refused):
    trainer, now, count = Trainer(), types.SimpleNamespace(), torch.zeros(())
    step = compiled(
        {
            "argument": trainer.accumulate,
            "attribute": lambda x, _: trainer.accumulate(x, now.update),
            "tensor": lambda x, _: trainer.accumulate(x, bool(count.add_(1) % period == 0)),
        }[by],
        fullgraph=False,
    )
    for number in range(1, calls + 1):
        now.update = number % period == 0
        step(X, now.update)
    refused(step, "alternate between programs|since it was recorded")


def test_an_accumulation_is_refused_before_its_first_update(refused):
    trainer = Trainer()
    warmed(step := compiled(trainer.accumulate), X)
    refused(step, "only accumulates gradients")

    def accumulate(model, optimizer, x, update):
        model(x).sum().backward()
        if update:
            optimizer.step()

    warmed(step := compiled(accumulate), trainer.model, trainer.optimizer, X, False)
    refused(step, "only accumulates gradients")


def test_a_function_with_no_optimizer_may_accumulate(reload):
    weight = nn.Parameter(torch.ones(4, 3))
    warmed(step := compiled(lambda x: (weight * x).sum().backward()), X)
    loaded = reload(step)
    loaded(X)
    same(loaded.state()["weight.grad"], weight.grad + X)


def test_a_module_that_was_trained_and_then_evaluated_exports_its_evaluation(reload):
    model = compiled(Trainer().model)
    for _ in range(5):
        model(X).sum().backward()
    with torch.no_grad():
        expected = warmed(model.eval(), X)
    same(reload(model)(X), expected)


def test_programs_that_take_turns_are_refused(refused):
    step = compiled(lambda x, flip: x.flip(0) if flip else x + 0)
    for flip in [False, True] * 5:
        step(X, flip)
    refused(step, "alternate between programs")


def test_one_skipped_update_does_not_count(goes_on):
    trainer = Trainer()

    def train(x):
        trainer.optimizer.zero_grad()
        (loss := trainer.model[0](x).mean()).backward()
        if loss.isfinite():
            trainer.optimizer.step()
        return loss.detach()

    warmed(step := compiled(train), X)
    step(X / 0)
    step(X)
    goes_on(step)


def test_an_update_or_a_clearing_outside_the_step_is_refused(refused):
    trainer = Trainer()
    backward = compiled(trainer.accumulate)
    for _ in range(5):
        backward(X)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad(set_to_none=False)
    refused(backward, r"gradient of .*model\.0\.\w+.* updated outside")

    train = compiled(lambda x: (trainer.accumulate(x), trainer.optimizer.step())[0])
    for _ in range(5):
        trainer.optimizer.zero_grad()
        train(X)
    refused(train, "zero_grad inside the function")


def halve_rate(optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda t, _: stoker.defer(t.scheduler.step), "defers a scheduler's step"),
        (lambda t, _: stoker.defer(lambda: t.scheduler.step()), "defers a scheduler's step"),
        (lambda t, _: stoker.defer(halve_rate, t.optimizer), "may change an optimizer"),
        (lambda t, _: stoker.defer(t.anneal), r"may change `\w+\.scale`"),
        (lambda t, _: stoker.defer(setattr, t, "scale", 1.0), "may change any attribute"),
        (lambda t, _: stoker.defer(t.model.train), r"may change `\w+\.model`"),
        (lambda t, _: stoker.defer(t.model[0].bias.data.clamp_, -1, 1), r"change .*0\.bias"),
        (lambda t, _: stoker.defer(lambda: t.model[1].running_mean.zero_()), "may change"),
        (lambda t, loss: stoker.defer(t.losses.append, loss.item()), None),
        (lambda t, loss: stoker.defer(t.log, loss), None),
        (lambda t, loss: stoker.defer(lambda: t.losses.append(loss.item())), None),
        (lambda t, loss: stoker.defer(print, "loss", loss), None),
        (lambda t, loss: stoker.defer(logging.getLogger("train").info, "%f", loss), None),
    ],
)
def test_deferred_work_may_log_but_not_steer(finish, message, refused, reload):
    trainer = Trainer()

    def train(x):
        finish(trainer, loss := trainer.train(x))
        return loss

    step = compiled(train, fullgraph=False)
    for _ in range(6):
        step(X)
    if message:
        refused(step, message)
        return
    loaded = reload(step)
    for _ in range(3):
        results = loaded(X)
        same(results[0] if isinstance(results, tuple) else results, step(X))


def difference(x, target, *, weight):
    return (x - target) * weight


class Difference(nn.Module):
    def forward(self, x, target, *, weight):
        return difference(x, target, weight=weight)


@pytest.mark.parametrize("f", [difference, torch.no_grad()(difference), Difference()])
def test_keywords_go_in_the_order_of_the_parameters(f, reload):
    tensors = {"x": X, "target": X + 1, "weight": X + 2}
    for names in itertools.permutations(tensors):
        warmed(step := compiled(f), **{name: tensors[name] for name in names})
        same(reload(step)(*tensors.values()), difference(**tensors))
    warmed(step := compiled(f), X, weight=tensors["weight"], target=tensors["target"])
    same(reload(step)(*tensors.values()), difference(**tensors))


def test_like_tensors_need_a_fixed_order(refused, reload):
    @dataclasses.dataclass
    class Batch:
        b: torch.Tensor
        a: torch.Tensor

    warmed(step := compiled(lambda **batch: batch["a"] - batch["b"]), b=X, a=X + 1)
    refused(step, "`b` and `a` .* could swap them")

    for f, batch in [
        (lambda batch: batch["a"] - batch["b"], {"b": X, "a": X + 1}),
        (lambda batch: batch.a - batch.b, Batch(X, X + 1)),
        (lambda batch: batch["views"][1] - batch["views"][0], {"views": [X, X + 1]}),
    ]:
        warmed(step := compiled(f), batch)
        same(reload(step)(X, X + 2), torch.full_like(X, 2))
    warmed(step := compiled(lambda batch: batch["a"] - batch["b"]), {"b": X[0] + 0, "a": X})
    same(reload(step)(X[1], X), X - X[1])


def block():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 3)))


def test_weights_go_to_a_module_only_if_no_other_could_be_meant(reload):
    student, teacher, head = block(), block().eval(), nn.Sequential(nn.Linear(3, 2))
    warmed(step := compiled(torch.no_grad()(lambda x: head(student(x) - teacher(x)))), X)
    loaded = reload(step)
    for module in (student, teacher):
        with pytest.raises(ValueError, match=r"'student' and under 'teacher'.*give the prefix"):
            loaded.copy_to(module)
    fresh = block()
    assert loaded.copy_to(fresh, "teacher") == ["1.num_batches_tracked"]
    same(fresh.state_dict(), teacher.state_dict())
    fresh = nn.Sequential(nn.Linear(3, 2))
    assert loaded.copy_to(fresh) == []
    same(fresh.state_dict(), head.state_dict())


def test_a_module_that_was_reached_through_a_list_is_not_given_its_doubles_weights(reload):
    student, teacher = nn.Linear(3, 3), nn.Linear(3, 3)
    parameters = list(student.parameters())

    @torch.no_grad()
    def f(x):
        return nn.functional.linear(x, *parameters) - teacher(x)

    warmed(step := compiled(f), X)
    with pytest.raises(ValueError, match=r"'teacher' fits, but.*give the prefix"):
        reload(step).copy_to(student)


def test_a_module_that_was_reached_layer_by_layer_is_not_given_its_doubles_weights(reload):
    student, teacher = (nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)) for _ in range(2))
    body, head = teacher
    warmed(step := compiled(torch.no_grad()(lambda x: student(x) - head(body(x)))), X)
    with pytest.raises(ValueError, match=r"'student' fits, but.*give the prefix"):
        reload(step).copy_to(teacher)


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("is_listed", [False, True])
def test_weights_go_by_their_names_in_the_module_wherever_else_they_are(kind, is_listed, reload):
    model = kind(3, 3)
    listed = list(model.parameters()) if is_listed else []
    f = torch.no_grad()(lambda x: sum(p.sum() for p in listed) + model(x)[0])
    warmed(step := compiled(f), X)
    fresh = kind(3, 3)
    assert reload(step).copy_to(fresh) == []
    same(fresh.state_dict(), model.state_dict())


def test_a_submodule_takes_its_weights_beside_a_layer_of_the_same_size(reload):
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(3, 3))), nn.Linear(3, 3))
    warmed(step := compiled(torch.no_grad()(lambda x: model(x))), X)
    fresh = nn.Sequential(nn.Sequential(nn.Linear(3, 3)))
    assert reload(step).copy_to(fresh) == []
    same(fresh.state_dict(), model[0].state_dict())


def tie(module):
    module[2][0].weight = module[0].weight


def replace_last_bias(make, module):
    module[2][0].bias = nn.Parameter(make(), requires_grad=False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (tie, "tied in the module, but not in the step"),
        (lambda module: module.pop(2), "give the prefix"),
        (functools.partial(replace_last_bias, lambda: torch.zeros(3).long()), "cannot take"),
        (functools.partial(replace_last_bias, lambda: torch.zeros(1).expand(3)), "not a plain"),
        (
            functools.partial(replace_last_bias, lambda: torch.zeros(3, device="meta")),
            "not a plain",
        ),
    ],
)
def test_a_module_that_cannot_take_all_the_weights_gets_none(spoil, message, reload):
    model = block()
    warmed(step := compiled(torch.no_grad()(lambda x: model(x))), X)
    loaded = reload(step)
    assert loaded.copy_to(block()) == []
    spoil(target := block())
    before = copy.deepcopy(target[:2].state_dict())
    with pytest.raises(ValueError, match=message):
        loaded.copy_to(target)
    same(target[:2].state_dict(), before)
