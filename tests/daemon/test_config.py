"""The config as people write it, and the commands that check it and keep the key."""

import os
import stat

import pytest

from ftd.cli import main
from ftd.daemon import config
from ftd.daemon.config import ClusterConfig, Config, keep_what_needs_restart, load_config
from ftd.daemon.keys import load_keys
from ftd.errors import FtdError
from ftd.units import parse_bytes, parse_seconds


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "SYSTEM_CONFIG", str(tmp_path / "ftd.toml"))
    return tmp_path / "ftd.toml"


def test_quantities():
    durations = {"90": 90, " 1.5 s": 1.5, "250ms": 0.25, "5m": 300, "1h 30min": 5400, "0": 0}
    assert {text: parse_seconds(text) for text in durations} == durations
    sizes = {"4096": 4096, "8GiB": 8 << 30, "8 gib": 8 << 30, "1.5G": 3 << 29, "2MB": 2_000_000}
    assert {text: parse_bytes(text) for text in sizes} == sizes


@pytest.mark.parametrize("parse", [parse_seconds, parse_bytes])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1e9", "5 apples", "1h30", "1,5", "9" * 400])
def test_what_is_no_quantity(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(file, encoding):
    settings = 'admin_group = "root"\n[incidents]\ntimeout = "5m"\ncommand = ["./page", "a b"]\n'
    file.write_text(f'{settings}[limits]\nmemory = "8GiB"\n[cluster]\n', encoding, newline="\r\n")
    read = load_config(str(file))
    assert (read.incidents.timeout, read.limits.memory, read.admin_group) == (300, 8 << 30, 0)
    assert read.incidents.command == (str(file.parent / "page"), "a b")
    assert read.cluster.key_file == str(file.parent / "cluster.key")


def test_an_empty_file_serves_every_user(file):
    file.touch()
    assert load_config(str(file)) == Config()
    assert Config().is_shared and not Config(socket="/elsewhere").is_shared


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('\nnodename = "a"', "`nodename`; did you mean `node_name`? (line 2)"),
        ("[cluster]\n\nseed = []", "`seed` in [cluster]; did you mean `seeds`? (line 3)"),
        ("[helth]\nenabled = true", "did you mean `health`? (line 1)"),
        ("[health]\nenabeld = true", "did you mean `enabled`? (line 2)"),
        ("\nlimits = { job = 1 }", "did you mean `jobs`? (line 2)"),
        ("[limits]\nxyzzy = 1", "the choices are jobs, connections"),
        ('[cluster]\nlog_level = "info"', "it belongs above the first [table] (line 2)"),
        ("seeds = []", "it belongs under [cluster]"),
        ('log_level = "warn"', "did you mean `warning`?"),
        ("[incidents]\ntimeout = 30s", "line 2, column 13); text and quantities go in quotes"),
        ('[incidents]\ntimeout = "soon"', "'soon' is not a duration such as"),
        ("[incidents]\ntimeout = inf", "must be a finite number (line 2)"),
        ("[incidents]\ntimeout = 0", "more than zero (line 2)"),
        ('[incidents]\ncommand = "page me"', "incidents.command: expected a [list]"),
        ('[metrics]\nbind = "a:b"\n[cluster]\nbind = "a"', "for metrics.bind (line 2)"),
        ("[limits]\njobs = 0", "limits.jobs: expected `int` >= 1 (line 2)"),
        ('admin_group = "no such group"', "no group is named 'no such group'"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(file, settings, complaint):
    file.write_text(settings)
    with pytest.raises(FtdError) as error:
        load_config(str(file))
    assert complaint in str(error.value)


def test_a_reload_applies_what_it_can():
    running = Config("a", cluster=ClusterConfig(bind="x"))
    wanted = Config("b", cluster=ClusterConfig(bind="y", seeds=("s",)), log_level="debug")
    assert keep_what_needs_restart(running, wanted) == (
        Config("a", cluster=ClusterConfig(bind="x", seeds=("s",)), log_level="debug"),
        ["node_name", "cluster.bind"],
    )
    assert keep_what_needs_restart(running, Config("a")) == (running, ["cluster"])


def test_from_a_fresh_host_to_a_rotated_key(file, capsys):
    def said(code, *arguments):
        assert main(["config", *arguments]) == code
        return "".join(capsys.readouterr())

    key = file.with_name("cluster.key")
    assert "the defaults apply" in said(0, "check")
    file.write_text("[cluster]")
    assert "ftd config keygen" in said(1, "check")
    said(0, "keygen")
    (old,) = load_keys(key)
    assert not key.stat().st_mode & stat.S_IRWXO
    assert "exists" in said(1, "keygen")
    assert "is valid" in (checked := said(0, "check")) and old.hex() not in checked

    key.chmod(0o644)
    assert "every user can read" in said(0, "check")
    assert "rotate add" in said(1, "rotate", "promote")
    said(0, "rotate", "add")
    first, new = load_keys(key)
    assert (first, stat.S_IMODE(key.stat().st_mode)) == (old, 0o640)
    assert "rotate promote" in said(1, "rotate", "retire")
    said(0, "rotate", "promote")
    assert "rotate retire" in said(1, "rotate", "promote")
    assert load_keys(key) == [new, old]
    said(0, "rotate", "retire")
    assert load_keys(key) == [new]
    assert sorted(os.listdir(file.parent)) == ["cluster.key", "ftd.toml"]

    file.write_text('[incidents]\ncommand = ["./absent"]')
    assert "is not a program" in said(1, "check", str(file))
