import gzip
import json
import os
import sys
import tracemalloc

import pytest
from click.testing import CliRunner

import pipeviz as pv
from pipeviz import disk
from pipeviz.cli import main
from pipeviz.disk import read_json_bytes, read_limited, replacing, write_atomically


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "run.json"
    write_atomically(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half of the ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_folders_are_made_and_text_is_utf8_with_its_own_line_ends(tmp_path):
    write_atomically(tmp_path / "a" / "b.csv", "×\r\n")
    assert (tmp_path / "a" / "b.csv").read_bytes() == b"\xc3\x97\r\n"
    with pytest.raises(IsADirectoryError, match="is a folder"):
        write_atomically(tmp_path / "a", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and POSIX permissions")
def test_links_and_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes in the file system")
def test_only_ordinary_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PermissionError, match="not an ordinary file"):
        write_atomically(tmp_path / "pipe", "")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_on_unpacked_bytes(tmp_path, pack):
    path = tmp_path / "zeros"
    path.write_bytes(pack(bytes(1000)))
    assert read_limited(path, 1000) == bytes(1000)
    with pytest.raises(ValueError, match="zeros is too large"):
        read_limited(path, 999)


def test_a_truncated_gzip_file(tmp_path):
    path = tmp_path / "cut.gz"
    path.write_bytes(gzip.compress(bytes(1000))[:-9])
    with pytest.raises(ValueError, match=r"cut\.gz is a damaged or truncated gzip"):
        read_limited(path, 10_000)


@pytest.mark.parametrize("unit", [b"{},", b"[[]],", b'"ab",', b" ", b'{"ph":"X","name":"PP:0F0"},'])
def test_a_small_gzip_that_expands_hugely_is_refused_before_it_is_unpacked(tmp_path, unit):
    path, mebibyte = tmp_path / "rank0.json.gz", gzip.compress(unit * (2**20 // len(unit)))
    path.write_bytes(gzip.compress(b'{"traceEvents":[') + mebibyte * 200 + gzip.compress(b"{}]}"))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"rank0\.json\.gz would take far more memory"):
            read_json_bytes(path, 2**30)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_a_plain_file_of_tiny_objects_is_refused(tmp_path):
    (tmp_path / "dense.json").write_bytes(b"{}," * 2**21)
    with pytest.raises(ValueError, match="far more memory"):
        read_json_bytes(tmp_path / "dense.json", 2**30)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_real_files_pass_at_any_size(tmp_path, monkeypatch, pack):
    import torch

    with torch.profiler.profile(record_shapes=True) as profiler, pv.record() as recorded:
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))
        pv.GPipe(model, [4, 4], devices="cpu", chunks=8)(torch.ones(8, 4)).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "profile.json"))
    recorded.save(tmp_path / "recorded.json")
    pv.simulate(pv.Schedule.named("zb_h1", 8, 64)).save(tmp_path / "simulated.json")

    monkeypatch.setattr(disk, "_FREE_MEMORY", 0)  # which is all that a very large file has
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        for form in (content, json.dumps(json.loads(content), separators=",:").encode()):
            path.write_bytes(pack(form))
            assert read_json_bytes(path, 2**30) == form


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("suffix", ["svg", "html", "pdf"])
@pytest.mark.parametrize("others", [[], ["other.csv"]])
def test_a_file_name_that_is_not_utf8_renders(tmp_path, monkeypatch, suffix, others):
    monkeypatch.chdir(tmp_path)
    names = [os.fsdecode(b"caf\xe9.csv"), *others]
    for name in names:
        pv.Schedule.named("1f1b", 2, 2).to_csv(name)
    assert pv.Schedule.from_csv(names[0]).name == "caf\N{REPLACEMENT CHARACTER}"
    result = CliRunner().invoke(main, ["render", *names, "-o", f"out.{suffix}"])
    assert (result.exit_code, result.output) == (0, f"Wrote out.{suffix}\n")
