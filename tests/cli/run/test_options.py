"""The installed torchrun's parser is the reference for ours."""

import argparse
import os
import shlex
from contextlib import ExitStack, suppress

import pytest
from torch.distributed.argparse_util import check_env, env
from torch.distributed.run import get_args_parser

from ftd.cli.run import command as run
from ftd.cli.run.options import TORCHRUN, VARIABLES
from ftd.cli.run.plan import plan
from ftd.errors import FtdError
from tests.launcher.torchrun.support import ROOT
from tests.versions import torch_is_before

ACTIONS = [
    action
    for action in get_args_parser()._actions
    if action.option_strings and action.dest not in ("help", "print_completion")
]
VALUES = {
    "rdzv_conf": "is_host=1",
    "rdzv_endpoint": "127.0.0.1:7",
    "master_addr": "127.0.0.2",
    "signals_to_handle": "SIGUSR1",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PET_", "TORCH", "CUDA_", "PYTHON_EXEC", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch(0o755)


def parse(*words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    run.configure(parser)
    return parser.parse_args(list(words))


def planned(line):
    with ExitStack() as held:
        return plan(parse("--socket", "/s", *shlex.split(line)), held)


def value_for(action):
    if action.nargs == 0:
        return []
    return [action.choices[-1] if action.choices else VALUES.get(action.dest, "2")]


def test_ftd_knows_every_option_and_variable_of_the_installed_torchrun():
    theirs = {flag for action in ACTIONS for flag in action.option_strings}
    ours = {flag for option in TORCHRUN for flag in (*option.spellings, option.short) if flag}
    assert ours >= theirs
    with_variable = [action for action in ACTIONS if isinstance(action, env | check_env)]
    variables = {f"PET_{action.dest.upper()}" for action in with_variable}
    assert set(VARIABLES) >= variables
    assert (ours, set(VARIABLES)) == (theirs, variables) or torch_is_before("2.14")
    docs = (ROOT / "docs/torchrun.md").read_text()
    assert [option.name for option in TORCHRUN if f"`--{option.name}" not in docs] == []


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.dest)
def test_each_way_of_writing_an_option_means_the_same(action, monkeypatch):
    value, torchrun = value_for(action), get_args_parser()
    expected = parse(action.option_strings[-1], *value, "train.py")
    assert getattr(expected, action.dest) is not None
    for flag in action.option_strings:
        assert parse("=".join([flag, *value]), "train.py") == expected
        for prefix in (flag[:end] for end in range(3, len(flag))):
            if len(torchrun._get_option_tuples(prefix)) == 1:
                assert parse(prefix, *value, "train.py") == expected
    if isinstance(action, env | check_env):
        monkeypatch.setenv(f"PET_{action.dest.upper()}", value[0] if value else "1")
        assert parse("train.py") == expected


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.dest)
def test_no_option_is_silently_ignored(action):
    base = "--rdzv-id job --nnodes 1:3"
    before, after = planned(f"{base} ./train.py"), "refused"
    with suppress(FtdError):  # NUMA binding, without a GPU
        after = planned(
            shlex.join([*base.split(), action.option_strings[0], *value_for(action), "./train.py"])
        )
    assert after != before
    assert after != "refused" or action.dest == "numa_binding"


def test_numa_binding_is_turned_off_where_torch_lacks_it(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options, notices = planned("--numa-binding node train.py")
    assert "--numa-binding is off: it needs torch 2.9 or later" in notices
    assert options.placement == planned("train.py")[0].placement


def test_the_prefix_option_beats_its_variable_and_takes_no_older_abbreviation(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "variable")
    options, notices = planned("--log-l option --log- logs train.py")
    assert (options.logs.prefix, options.logs.folder) == ("option", "logs")
    assert "--log-line-prefix-template has no effect without --tee" in notices


def test_whatever_follows_the_script_is_the_scripts():
    words = ("--", "--n", "-h", "--nnodes", "4", "-m", "", "--store=x", "--")
    args = parse("--nnodes", "2", "train.py", *words)
    assert (args.nnodes, args.store, args.arguments) == ((2, 2), None, words)
    assert parse("--", "-odd.py", "-h").script == "-odd.py"


def test_the_command_line_beats_a_variable(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "nonsense")
    assert parse("--nnodes=3", "train.py").nnodes == (3, 3)


@pytest.mark.parametrize(
    ("line", "variables", "complaint"),
    [
        ("--r 1 train.py", {}, "could be"),
        ("--nproc-pre-node 2 train.py", {}, "did you mean --nproc-per-node"),
        ("--lr 3 train.py", {}, "go after the script"),
        ("--tee 4 train.py", {}, "3 (both)"),
        ("--tee", {}, "expected one argument"),
        ("--rdzv-conf timeout train.py", {}, "KEY=VALUE"),
        ("--signals-to-handle SIGKILL train.py", {}, "not a signal that ftd can handle"),
        ("train.py", {"PET_STANDALONE": "true"}, "PET_STANDALONE: 'true' is neither 1 nor 0"),
        ("--nnodes 2", {}, "SCRIPT"),
    ],
)
def test_bad_words_name_the_cause(line, variables, complaint, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        parse(*line.split())
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "variables", "complaint"),
    [
        ("-m --no-python train", {}, "-m needs Python"),
        ("--no-python train.py", {}, "cannot run train.py"),
        ("train.py", {"PYTHON_EXEC": "/no/python"}, "PYTHON_EXEC"),
        ("--nproc 3 --virtual train.py", {"CUDA_VISIBLE_DEVICES": "0,1"}, "each of 3 trainers"),
        ("--nproc gpu train.py", {"CUDA_VISIBLE_DEVICES": ""}, "Cuda is not available"),
        ("--rdzv-conf join_timeout=soon train.py", {}, "not a duration"),
    ],
)
def test_what_cannot_run_is_refused_before_the_job_opens(line, variables, complaint, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FtdError, match=complaint):
        planned(line)


def test_torchruns_timeouts_become_ftds(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "9")
    options, notices = planned("--rdzv-conf join_timeout=70,is_host=1 train.py")
    assert (options.settings.join_timeout, options.shutdown_timeout) == (70, 9)
    assert notices == ["--rdzv-conf is_host is not needed: hosts meet in the store"]
    options, _ = planned("--rdzv-conf timeout=80 --shutdown-timeout 0 train.py")
    assert (options.settings.join_timeout, options.shutdown_timeout) == (80, 0)


def test_jobs_without_an_id_are_told_apart_by_their_commands(monkeypatch):
    def name(line):
        return planned(f"--nnodes 2 {line}")[0].command_id.name

    first = name("--rdzv-endpoint 127.0.0.1:7 train.py a")
    assert name("--rdzv-endpoint 127.0.0.1:7 --nproc 4 --node-name b train.py a") == first
    others = [name("--rdzv-endpoint 127.0.0.1:8 train.py a"), name("train.py a")]
    others.append(name("--rdzv-endpoint 127.0.0.1:7 train.py b"))
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    others.append(name("--rdzv-endpoint 127.0.0.1:7 train.py a"))
    assert len({first, *others}) == 5


def test_preload_repeats_and_says_when_it_is_ignored(capsys):
    assert planned("--preload a.b --preload c --preload c -m train")[0].preload == ("a.b", "c")
    for line in ("--no-warm -m train", "--no-python true"):
        options, notices = planned(f"--preload a {line}")
        assert options.preload == () and notices[-1].startswith("--preload is ignored, as")
    for wrong in ("a,b", "model.py", "src/model", ""):
        with pytest.raises(SystemExit):
            parse("--preload", wrong, "train.py")
        assert "give one module's name" in capsys.readouterr().err
