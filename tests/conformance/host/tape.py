"""Composes a script whose step counts, logs, samples or uses NumPy, from the tables in rules/tape.

The step has four *slots*: before its tensor work, in its forward pass, after its backward pass and
after its optimizer. They are filled by one or more *features*, each of which follows a number:

    source -> passage -> ... -> passage -> sink

The *source* yields a number that varies, each *passage* computes with it or hands it on, and the
*sink* makes it matter. Each of these is a rule, which may have these fields:

    make, cleanup       code that runs before the script's calls, and after them
    use                 code in the step, which takes the number as $o and yields one as $r
    earlier, later      more code in the step, in the same slot or in one before or after it
    slot                the first slot that `use` may be in
    between             code that runs before each call, whose index is `turn`
    argument            an expression that is passed to the step, which has it as $a
    state               an expression that is compared after each call
    start               the first value of a *place*, which is $p in the step and $q outside it
    trains              it needs a step that has an optimizer
    rough               the number has been through a kernel's rounding

$c calls the rule's function `$h_act` from inside a host call. $E and $F are effects of any kind.
Only a rough number is compared with a tolerance, so it is kept from whatever would magnify its last
bit. Any other must be Python's to the bit, which is why states are given as their `repr`.
"""

import re
import textwrap
from dataclasses import dataclass, field

from .choices import Choices, Indices
from .generate import Node, Program, Rule, fill, notable
from .grammar import TABLES

FEATURE_CHANCES = {"p": 1.0, "q": 0.4, "r": 0.12}
PASSAGE_CHANCES = (0.4, 0.12)
SLOTS = "ABCD"
SLOT_WEIGHTS = (4, 2, 1, 2)
# Of staying in a slot, and of moving by one, two or three.
DISTANCE_WEIGHTS = (4, 2, 1, 2)


@dataclass
class Parts:
    """What the features add to a script, each as lines or expressions."""

    setup: list[str] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    slots: list[list[str]] = field(default_factory=lambda: [[] for _ in SLOTS])
    arguments: dict[str, str] = field(default_factory=dict)
    cells: list[str] = field(default_factory=list)
    between: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    cleanup: list[str] = field(default_factory=list)
    trains: bool = False


class Feature:
    def __init__(self, node: Node, parts: Parts) -> None:
        self.node, self.parts = node, parts
        self.source = node.at("source").rule("source")
        self.slot = node.choices.index(f"{node.path}/slot", SLOT_WEIGHTS)
        self.number = ""

    def add_code(self) -> None:
        kind = "smooth " if "rough" in self.source else ""
        self.add(self.source)
        for i, chance in enumerate(PASSAGE_CHANCES, 1):
            if self.node.flip(f"passage{i}", chance):
                self.add(self.node.at(f"passage{i}").rule(f"{kind}passage"))
        sink = self.node.at("sink")
        self.slot = self.moved(sink.at("slot"), 1)
        self.add(sink.rule(f"{kind}sink"))

    def moved(self, node: Node, direction: int) -> int:
        distance = node.choices.index(f"{node.path}/distance{direction}", DISTANCE_WEIGHTS)
        return min(max(self.slot + direction * distance, 0), len(SLOTS) - 1)

    def add_place(self, rule: Rule, name: str) -> dict[str, str]:
        place, name = rule.node.at("place").rule("place"), f"{name}_place"
        self.parts.setup.append(fill(place["make"], h=name, v=rule["start"]))
        self.parts.declarations.append(fill(place["declare"], h=name))
        if "cell" in place:
            self.parts.cells.append(name)
        inside = fill(place["inside"], h=name)
        outside = fill(place["outside"], h=name) or inside
        self.parts.probes.append(outside if "rough" in self.source else f"repr({outside})")
        return {"p": inside, "q": outside}

    def add(self, rule: Rule) -> None:
        node, parts = rule.node, self.parts
        name = node.path.replace("/", "_")
        letters = {"h": name, "o": self.number, "r": f"{name}_number", "a": f"{name}_given"}
        if "start" in rule:
            letters |= self.add_place(rule, name)
        texts = "\n".join(rule[each] for each in rule.entry.fields)
        for letter in "EF":
            if f"${letter}" in texts:
                letters[letter] = node.at(letter).expand("@EFFECT")
        parts.setup.append(fill(rule["make"], **letters))
        if "$c" in texts:
            carrier = node.at("carrier").rule("carrier")
            names = {"h": f"{name}_carrier", "f": f"{name}_act"}
            parts.setup.append(fill(carrier["make"], **names))
            letters["c"] = fill(carrier["use"], **names)

        self.slot = max(self.slot, int(rule["slot"] or 0))
        use = rule["use"]
        if not node.path.endswith("/sink") and "$r" not in use:
            use = f"$r = {use}"
        for text, direction in ((rule["earlier"], -1), (use, 0), (rule["later"], 1)):
            if text not in ("", "pass"):
                slot = self.moved(node, direction) if direction else self.slot
                parts.slots[slot].append(fill(text, **letters))
        self.number = letters["r"]

        if "argument" in rule:
            parts.arguments[letters["a"]] = fill(rule["argument"], **letters)
        parts.between.append(fill(rule["between"], **letters))
        parts.probes.append(fill(rule["state"], **letters))
        parts.cleanup.append(fill(rule["cleanup"], **letters))
        parts.trains |= "trains" in rule


def add_shared(node: Node, parts: Parts) -> None:
    """Makes the objects that any rule may use, where the script names them."""
    for entry in TABLES["shared"]:
        lines = [*parts.setup, *parts.between, *(line for slot in parts.slots for line in slot)]
        if re.search(rf"(?<![.\w]){entry.text}\b", "\n".join(lines)):
            rule = Rule(node, entry)
            parts.setup.insert(0, rule["make"])
            parts.probes.append(rule["state"])
            parts.cleanup.append(rule["cleanup"])


def assemble(node: Node, parts: Parts) -> str:
    add_shared(node, parts)
    loops = [each for each in TABLES["loop"] if "trains" in each.fields or not parts.trains]
    label = f"{node.path}/{'training ' * parts.trains}loop"
    loop = Rule(node, node.choices.pick(label, loops))
    slots = {letter: "\n".join(lines) for letter, lines in zip(SLOTS, parts.slots, strict=True)}
    body = "\n".join([*parts.declarations, fill(loop["step"], **slots)])
    step = f"def step({', '.join(['x', *parts.arguments])}):\n{textwrap.indent(body, '    ')}"
    if cells := ", ".join(parts.cells):
        step = f"def enclose({cells}):\n{textwrap.indent(step, '    ')}\n    return step"
        step += f"\nstep = enclose({cells})"
    script = fill(
        node.expand("@TAPE_SCRIPT"),
        s="\n".join([loop["make"], *parts.setup, step]),
        a=", ".join(["x", *parts.arguments.values()]),
        f=loop["finish"],
        b="\n".join(parts.between),
        p=", ".join(f"lambda: {each}" for each in (loop["state"], *parts.probes) if each),
    )
    return "\n".join(line for line in script.splitlines() if line.strip())


def generate(source: int | Indices) -> Program:
    """The program for a seed, or for the choices of an earlier one."""
    choices, parts, topics = Choices(source), Parts(), set()
    for name, chance in FEATURE_CHANCES.items():
        if choices.flip(name, chance):
            feature = Feature(Node(choices, name), parts)
            feature.add_code()
            topics.add(feature.source.entry.topic)
    script = assemble(Node(choices, "script"), parts)
    cleanup = "\n".join(reversed(parts.cleanup))
    return Program(choices.indices(), script, cleanup, notable(choices), tuple(sorted(topics)))
