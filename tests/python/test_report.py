import importlib.util
import re
from html.parser import HTMLParser

import pytest
import torch

import stoker

SOURCE = """
def loss(x, weight):
    hidden = x @ weight  # <script>alert("&")</script>
    return hidden.tanh().sum()
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.links, self.rows = set(), set(), set(), [""]
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.ids.add(attributes.get("id"))
        self.links.add(attributes.get("href") or attributes.get("src"))
        if tag == "tr":
            self.rows.append("")

    def handle_data(self, data):
        self.rows[-1] += data + " "


@pytest.fixture
def compiled(tmp_path):
    source = tmp_path / "<b>model.py"
    source.write_text(SOURCE)
    specification = importlib.util.spec_from_file_location("model", source)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    function = stoker.compile(module.loss, fullgraph=True)
    for _ in range(5):
        function(torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)).backward()
    return function


def test_page_times_source_lines_and_links_them_to_kernels(compiled, tmp_path):
    compiled.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    (line,) = [row for row in page.rows if "x @ weight" in row]
    assert float(re.match(r"([\d.]+) [µm]s", line)[1]) > 0
    assert any("matmul [64,64,64]" in row and "<b>model.py:3" in row for row in page.rows)
    assert {"svg", "rect"} <= page.tags
    links = page.links - {None}
    assert links and all(link[0] == "#" and link[1:] in page.ids for link in links)

    assert '<script>alert("&")</script>' in line
    assert not {"script", "b"} & page.tags


def test_errors_name_the_cause(compiled, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        compiled.report(tmp_path / "missing" / "report.html")
    with pytest.raises(ValueError, match="not been replayed"):
        stoker.compile(torch.sin).report(tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_a_program_that_is_cut_reports_every_part(tmp_path):
    step = stoker.compile(lambda x: x[x.sin() > 0].exp().sum(), fullgraph=True)
    for count in range(20, 90, 7):
        step(torch.arange(float(count)))
    assert step.stats().replays > 0
    step.report(tmp_path / "report.html")
    kernels = "".join(Page(tmp_path / "report.html").rows)
    assert re.search(r"loop sin.*call aten::nonzero.*loop \w*exp", kernels, re.DOTALL)
