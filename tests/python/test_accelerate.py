"""What importing stoker does to accelerate and to the import system."""

import copy
import enum
import importlib
import importlib.util
import pickle
import runpy
import sys
import warnings
import zipfile

import pytest

from _stoker_launcher.import_hook import after_import
from stoker import _accelerate

ENUM = "import enum\nclass DynamoBackend({}):\n    NO = 'NO'\n"
TODAY = ENUM.format("str, enum.Enum")
CHANGED = {
    "renamed": "",
    "not of strings": ENUM.format("enum.Enum"),
    "not an enum": "DynamoBackend = ['NO']",
    "looked up otherwise": (
        "import enum\n"
        "class ByName(enum.EnumMeta):\n"
        "    def __call__(cls, value):\n"
        "        raise ValueError(value)\n" + ENUM.format("str, enum.Enum, metaclass=ByName")
    ),
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path. The modules of these tests, and their finders, go afterwards."""

    def ours():
        return [name for name in sys.modules if name.partition(".")[0] in ("accelerate", "guest")]

    monkeypatch.syspath_prepend(tmp_path)
    finders = [f for f in sys.meta_path if type(f).__module__ != after_import.__module__]
    monkeypatch.setattr(sys, "meta_path", finders)
    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    yield tmp_path
    for name in ours():
        del sys.modules[name]


def install_accelerate(site, utils, first=""):
    (site / "accelerate").mkdir()
    (site / "accelerate/__init__.py").write_text(f"{first}\nfrom . import utils")
    (site / "accelerate/utils.py").write_text(utils)


def import_stoker():
    runpy.run_path(_accelerate.__file__)


def import_accelerate():
    return importlib.import_module("accelerate").utils


def test_the_real_accelerate_takes_the_name_and_lists_only_its_own():
    utils = pytest.importorskip("accelerate.utils")
    plugin = utils.TorchDynamoPlugin(backend="stoker")
    assert plugin.to_kwargs()["backend"] == "stoker"
    assert pickle.loads(pickle.dumps(plugin)).backend is copy.deepcopy(plugin).backend
    assert "STOKER" not in utils.DynamoBackend.__members__
    with pytest.raises(ValueError, match="'OTHER' is not a valid DynamoBackend"):
        utils.TorchDynamoPlugin(backend="other")


@pytest.mark.parametrize("order", ["stoker first", "accelerate first", "stoker meanwhile"])
def test_the_name_is_taken_in_any_order_and_no_finder_stays(order, site):
    # Under `stoker run`, accelerate's import of torch imports stoker.
    meanwhile = f"import runpy; runpy.run_path({_accelerate.__file__!r})"
    install_accelerate(site, TODAY, meanwhile if order == "stoker meanwhile" else "")
    finders = list(sys.meta_path)
    if order == "stoker first":
        import_stoker()
        assert "accelerate" not in sys.modules
    backends = import_accelerate().DynamoBackend
    if order == "accelerate first":
        import_stoker()
    assert isinstance(backends("STOKER"), enum.Enum) and backends("STOKER").value == "STOKER"
    assert sys.meta_path == finders


def test_without_accelerate_there_is_no_finder(site, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    finders = list(sys.meta_path)
    import_stoker()
    assert sys.meta_path == finders


@pytest.mark.parametrize("stoker_first", [False, True])
@pytest.mark.parametrize("change", CHANGED)
def test_a_changed_accelerate_gives_one_warning(change, stoker_first, site):
    install_accelerate(site, CHANGED[change])
    with pytest.warns(RuntimeWarning, match=r"may refuse .* call stoker\.enable\(\)") as caught:
        for load in (import_stoker, import_accelerate)[:: 1 if stoker_first else -1]:
            load()
    assert len(caught) == 1


@pytest.mark.parametrize(
    "more",
    ["    STOKER = 'STOKER'", "    _missing_ = classmethod(lambda cls, value: cls.NO)"],
)
def test_an_accelerate_that_takes_the_name_is_left_alone(more, site):
    install_accelerate(site, TODAY + more)
    backends = import_accelerate().DynamoBackend
    before = dict(vars(backends))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        import_stoker()
    assert vars(backends) == before


def test_the_enums_own_hook_still_answers(site):
    install_accelerate(
        site, TODAY + "    _missing_ = classmethod(lambda cls, value: None if value else cls.NO)"
    )
    import_stoker()
    backends = import_accelerate().DynamoBackend
    assert backends("") is backends.NO and backends("STOKER") == "STOKER"


def test_a_hook_outlasts_a_search_and_a_failed_import(site):
    (site / "guest.py").write_text("raise OSError")
    seen = []
    after_import("guest", seen.append)
    assert importlib.util.find_spec("guest").loader.get_source("guest") == "raise OSError"
    with pytest.raises(OSError):
        importlib.import_module("guest")
    (site / "guest.py").write_text("")
    module = importlib.import_module("guest")
    importlib.reload(module)
    assert seen == [module]


@pytest.mark.parametrize("zipped", [False, True])
def test_a_module_keeps_its_own_loader(zipped, site, monkeypatch):
    if zipped:
        with zipfile.ZipFile(site / "all.zip", "w") as archive:
            archive.writestr("guest.py", "loader = __loader__")
        monkeypatch.syspath_prepend(site / "all.zip")
    else:
        (site / "guest.py").write_text("loader = __loader__")
    kind = type(importlib.util.find_spec("guest").loader)
    seen = []
    after_import("guest", seen.append)
    module = importlib.import_module("guest")
    assert seen == [module]
    assert module.loader is module.__spec__.loader and type(module.loader) is kind
    assert "exec_module" not in vars(module.loader)
