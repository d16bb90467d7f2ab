"""The samples in the Python pages of the manual run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
SAMPLES = {
    f"{page}-{number}": sample
    for page in ("../README", "custom-ops", "descent", "forward", "python", "replay", "sizes")
    for number, sample in enumerate(
        re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, tmp_path):
    assert "assert " in SAMPLES[name]
    script = tmp_path / "sample.py"
    script.write_text(SAMPLES[name])
    runpy.run_path(str(script))
