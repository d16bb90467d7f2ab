"""Reads the tables in rules/.

A table is a list of alternatives, the plainest first, since shrinking moves towards it. One that
starts with `?` is rare, because stoker is expected to run it eagerly, and one that starts with `*4`
is four times as likely as the others. An indented line continues the line before it.

    @NAME:              a table of phrases, one on each line
    [table] name        a rule. Each `field: text` under it adds an alternative to that field

In any text:

    @NAME               one of that table's phrases
    <<old|new>>         `old` at first and when a change is undone, `new` when it is made
    `expression`        made either in place or once, outside the step
    $h, $o, $v, $r      the object's global name, the object as the step reached it, the value that
                        it holds, and the variable for what is read. A text with no $r is an
                        expression. Each file says what other letters it uses.
"""

import collections
import pathlib
import re
import textwrap
from dataclasses import dataclass, field

RARE = 0.08


@dataclass
class Alternative:
    """A phrase, or a rule with its name for a text."""

    text: str
    weight: float = 1.0
    topic: str = ""
    """The name of the file that it is in."""
    fields: dict[str, list["Alternative"]] = field(default_factory=dict)


def alternative(text: str, topic: str) -> Alternative:
    first, _, rest = text.partition("\n")
    mark, first = re.fullmatch(r"(\?|\*[\d.]+ )? *(.*)", first).groups()
    weight = RARE if mark == "?" else float(mark[1:]) if mark else 1.0
    rest = rest if first.endswith(":") else textwrap.dedent(rest)
    return Alternative(f"{first}\n{rest}".strip(), weight, topic)


def entries(path: pathlib.Path) -> list[str]:
    """The unindented lines of a file, each with those that continue it."""
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    return re.split(r"\n(?! )", "\n".join(lines))


def read_tables(folder: pathlib.Path) -> dict[str, list[Alternative]]:
    tables = collections.defaultdict(list)
    for path in sorted(folder.rglob("*.txt")):
        phrases = rule = None
        for entry in entries(path):
            if header := re.fullmatch(r"@([A-Z_\d]+):", entry):
                phrases, rule = tables[header[1]], None
            elif header := re.fullmatch(r"\[([a-z ]+)\] ([?*\w][\w ,.-]*)", entry):
                rule = alternative(header[2], path.stem)
                tables[header[1]].append(rule)
            elif rule:
                name, text = entry.split(":", 1)
                choice = alternative(text.removeprefix(" "), path.stem)
                rule.fields.setdefault(name, []).append(choice)
            else:
                phrases.append(alternative(entry, path.stem))
    return dict(tables)


TABLES = read_tables(pathlib.Path(__file__).parent / "rules")
