"""A seeded slice of the host fuzzer, and checks that it can find a fault."""

import dataclasses
import pathlib
import re
import subprocess
import sys

import pytest
from conformance.host import compare, tape
from conformance.host.choices import shrink
from conformance.host.generate import Program, generate
from conformance.host.grammar import TABLES
from conformance.host.ways import WAYS

import stoker

ROOT = pathlib.Path(__file__).parents[2]
LEAST_TAPE_SHARE = 0.3


def fuzz(family, way, count):
    """The shares of programs that replayed and that were invalid. None may differ from eager."""
    # In another process, because the programs change global settings.
    command = [sys.executable, "-m", "tests.conformance.host", "--shrink", "5"]
    command += ["--family", family, "--way", way, "--count", str(count)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    replayed, invalid = re.search(r"(\d+) replayed .* (\d+) invalid", run.stdout).groups()
    return int(replayed) / count, int(invalid) / count


@pytest.mark.parametrize(("way", "count"), [("compile", 600), ("descent", 50), ("enable", 50)])
def test_programs_that_change_state_match_eager(way, count):
    replayed, invalid = fuzz("guards", way, count)
    assert replayed > 0.55 and invalid < 0.04


@pytest.mark.parametrize(("way", "count"), [("compile", 300), ("descent", 30), ("enable", 30)])
def test_programs_that_count_log_and_sample_match_eager(way, count):
    replayed, invalid = fuzz("tape", way, count)
    assert replayed > LEAST_TAPE_SHARE and invalid < 0.04


def test_a_seed_gives_one_valid_script():
    for seed in range(1000):
        source = tape.generate(seed).source
        compile(source, f"<seed {seed}>", "exec")
        assert tape.generate(tape.generate(seed).indices).source == source


@pytest.mark.parametrize("times", [0, 2], ids=["dropped", "doubled"])
@pytest.mark.parametrize("effect", range(len(TABLES["EFFECT"])))
def test_an_effect_that_does_not_happen_once_is_reported(effect, times, monkeypatch):
    """The effect goes wrong in the last call only, where no result of the step can show it."""
    text = TABLES["EFFECT"][effect].text
    sink = [each.text for each in TABLES["sink"]].index("effect")
    program = tape.generate({"p": 1, "p/sink/sink": sink, "p/sink/E/EFFECT": effect})
    assert program.source.count(text) == 1 and "call(12)" in program.source
    source = program.source.replace(text, f"for _ in range(repeats): {text}")
    program = dataclasses.replace(program, source=f"repeats = 1\n{source}")

    def fault_with(last):
        def compile_(function, **options):
            counts = iter([1] * 11 + [last])

            def step(*args):
                function.__globals__["repeats"] = next(counts)
                return function(*args)

            step.stats = stoker.stats
            return step

        monkeypatch.setattr(stoker, "compile", compile_)
        return compare.run(program).fault

    assert fault_with(1) is None
    assert fault_with(times).startswith("line 12 of the output")


@pytest.mark.parametrize("way", ["compile", "descent"])
def test_a_stale_result_is_reported(way, monkeypatch):
    def remember_first(function, **options):
        results = []

        def stale(*args):
            results.append(function(*args))
            return results[0]

        stale.stats = stoker.stats
        return stale

    plainest = generate({"p": 1})
    outcome = compare.run(plainest, way)
    assert outcome.replayed and not outcome.fault and bool(outcome.refusal) == (way == "descent")
    monkeypatch.setattr(stoker, "compile", remember_first)
    assert compare.run(plainest, way).fault.startswith("line 2 of the output, value 1:")


def test_only_a_program_that_amplifies_rounding_is_excused():
    def is_excused(expression):
        step = f"x = {compare.INPUT}\nsee(lambda: {expression})"
        program = Program({}, f"torch.manual_seed(0)\n{step}", "", (), ())
        way = WAYS["enable"]()
        expected = compare.observe(program, compile(program.source, "", "exec"), way.eager_api())
        return compare.amplifies_rounding(program, way, [[1e9]], expected)

    assert is_excused("(x.double().sum() * 1e7).sin().item()")
    assert not is_excused("x.sum().item()")


def test_shrinking_keeps_only_the_rules_that_fail():
    def has_slots(indices):
        return "__slots__" in generate(indices).source

    large = next(p for p in map(generate, range(999)) if has_slots(p.indices) and len(p.rules) > 8)
    assert generate(shrink(large.indices, has_slots)).rules == ("slots",)
