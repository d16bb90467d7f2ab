"""Exports, saved steps and reports treat what is at their path alike."""

import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replaying import warmed

import stoker


@pytest.fixture(scope="module", params=["export", "save", "report"])
def write(request, tmp_path_factory):
    table = torch.ones(50_000)  # More than a pipe holds.
    warmed(step := stoker.compile(lambda x: x * table), torch.ones(1))
    stoker.export(step, path := tmp_path_factory.mktemp("saving") / "step")
    return {
        "export": lambda path: stoker.export(step, path),
        "save": stoker.load(path).save,
        "report": step.report,
    }[request.param]


@pytest.fixture
def contents(write, tmp_path_factory):
    write(path := tmp_path_factory.mktemp("contents") / "file")
    return path.read_bytes()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


def test_a_file_keeps_its_mode_and_a_new_one_follows_the_umask(write, path, contents):
    for mode in 0o600, 0o640, 0o666, 0o750:
        path.chmod(mode)
        write(path)
        assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, contents)
    umask = os.umask(0o027)
    try:
        write(new := path.with_name("n" * 255))
    finally:
        os.umask(umask)
    assert stat.S_IMODE(new.stat().st_mode) == 0o640


def test_links_are_followed(write, tmp_path, path, contents):
    (tmp_path / "links").mkdir()
    for name, target in [("near", "../file"), ("far", "near"), ("dangling", "../new")]:
        (tmp_path / "links" / name).symlink_to(target)
    for name, target in [("far", path), ("dangling", tmp_path / "new")]:
        write(link := tmp_path / "links" / name)
        assert link.is_symlink() and target.read_bytes() == contents
    (tmp_path / "circle").symlink_to("circle")
    with pytest.raises(OSError, match=r"symbolic links.*circle"):
        write(tmp_path / "circle")


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(write, path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(OSError, match=r"too large.*file"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_pipe_is_written_to(write, tmp_path, contents):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write(pipe)
    assert pipe.is_fifo() and received.result() == contents


def test_a_descriptor_is_written_to_where_it_stands(write, path, contents):
    with path.open("wb", buffering=0) as stream:
        stream.write(b"before")
        write(f"/dev/fd/{stream.fileno()}")
        stream.write(b"after")
    assert path.read_bytes() == b"before" + contents + b"after"
