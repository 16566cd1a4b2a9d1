"""What the GPU kit does around its rows. `make gpu-rehearsal` runs the rows themselves."""

import json
import runpy
import signal
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

from xpoptim.adapters import torch as optim

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from benchmarks.gpu import command, report, supervisor  # noqa: E402
from benchmarks.gpu.rows import Result, Setting, Stage  # noqa: E402
from benchmarks.gpu.stages import conformance, graphs, kernel, times, training  # noqa: E402
from benchmarks.gpu.worker import attempt  # noqa: E402
from benchmarks.traffic import bytes_per_parameter  # noqa: E402

REHEARSAL = Setting("cpu", on_gpu=False, is_small=True, layers=18)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run stages of kit_stages.py, and return the exit status and the records of their rows."""

    def run(*names, seconds=300, **options):
        stages = [
            Stage(name, f"devices.kit_stages:{name}", 1, needs_torch=False, **options)
            for name in names
        ]
        monkeypatch.setattr(command, "STAGES", stages)
        monkeypatch.setattr(command, "_NAMES", list(names))
        status = command.main(["--out", str(tmp_path), "--seconds", str(seconds), "--jobs", "2"])
        lines = (tmp_path / "results.jsonl").read_text().splitlines()
        return status, [x for x in map(json.loads, lines) if x["stage"] != "versions"]

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_a_row_that_fails_or_crashes_costs_only_itself(run, tmp_path, capsys):
    status, records = run("faulty")
    assert status == 1
    assert [(x["status"], x["note"]) for x in records] == [
        ("passed", ""),
        ("failed", "too far"),
        ("skipped", "no such library"),
        ("failed", "Adam takes a slower path: its kernel failed"),
        ("failed", "RuntimeError: an illegal memory access"),
        ("passed", ""),
        ("failed", "the process crashed, with exit code -11"),
        ("passed", ""),
    ]
    # Only an error that may have spoilt the GPU's context costs a new process.
    first, wrong, raised, second, third = (
        records[i]["figures"]["process"] for i in (0, 1, 4, 5, 7)
    )
    assert first == wrong == raised
    assert len({first, second, third}) == 3
    assert records[1]["figures"]["error"] is None
    log, printed = (tmp_path / "log.txt").read_text(), capsys.readouterr().out
    for words in ("said by a row", "in _raises", "in _crashes", "FAILED: 3 passed, 4 failed"):
        assert words in log
    assert "failed: faulty, 1_wrong: too far" in printed


def test_a_row_that_hangs_fails_and_the_log_says_where(run, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_PATIENCE", 0)
    status, records = run("hanging", seconds=16)
    assert (status, [x["status"] for x in records]) == (1, ["passed", "failed", "passed"])
    assert "hung" in records[1]["note"]
    assert "in _hangs" in (tmp_path / "log.txt").read_text()


def test_a_stage_that_is_out_of_time_leaves_the_next_its_share(run, monkeypatch):
    monkeypatch.setattr(command, "_LEAST", 0)
    status, records = run("hanging", "fine", seconds=14)
    assert status == 0
    assert [x["status"] for x in records] == ["passed", *["unfinished"] * 2, *["passed"] * 6]


@pytest.mark.parametrize(
    ("stage", "note"), [("unimportable", "no_such_package"), ("dying", "exit code 3")]
)
def test_a_stage_that_cannot_start_costs_only_itself(stage, note, run):
    status, (first, *others) = run(stage, "fine")
    assert (status, first["status"]) == (1, "failed")
    assert note in first["note"]
    assert [x["status"] for x in others] == ["passed"] * 6


def test_parallel_workers_take_each_row_once_and_a_second_run_is_added(run):
    for runs in (1, 2):
        status, records = run("fine", is_parallel=True)
        assert (status, sorted(x["row"] for x in records)) == (0, sorted("012345" * runs))


def test_workers_share_the_bytecode_of_a_torch_that_has_none(run, tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (record,) = run("importing")[1]
    bytecode = record["figures"]
    assert bytecode["is written"]
    assert not Path(bytecode["file"]).exists()  # the run leaves nothing behind


@pytest.mark.parametrize(
    ("results", "status", "word"),
    [
        ([("times", "passed"), ("times", "unfinished"), ("graphs", "skipped")], 0, "PASSED"),
        ([("kernel", "passed"), ("kernel", "unfinished")], 1, "INCOMPLETE"),
        ([("kernel", "passed"), ("times", "unfinished")], 1, "INCOMPLETE"),
        ([("versions", "passed"), ("kernel", "skipped")], 2, "NOTHING RAN"),
    ],
)
def test_a_run_that_proves_nothing_has_not_passed(results, status, word):
    found = report.verdict([Result(stage, "row", x) for stage, x in results])
    assert (found[0], found[1].partition(":")[0]) == (status, word)


@pytest.mark.parametrize(
    "words", [["--seconds", "0"], ["--only", "speed"], ["--jobs", "0"], ["--out", __file__]]
)
def test_bad_arguments_are_named_before_anything_is_written(words, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(["--out", str(tmp_path / "out"), *words])
    assert words[0] in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_the_summary_fits_two_screens_when_every_row_fails_in_its_own_way():
    setting = Setting("cuda", on_gpu=True, is_small=False, layers=18)
    listers = [kernel.rows, times.timed_rows, times.profiled_rows, training.rows, graphs.rows]
    results = [Result("versions", "", "passed", figures={"Python": "3.12"})]
    for stage, rows in zip(report.STAGES, [*listers, conformance.rows], strict=True):
        for row in rows(setting):
            results.append(Result(stage.name, row.name, "failed", row.name * 99, line=row.line))
    lines = report.summary(results, setting).splitlines()
    assert len(results) > 200
    assert len(lines) <= 100
    assert max(map(len, lines)) <= 110


@pytest.mark.parametrize("fuse", ["0", "foreach"])
@pytest.mark.parametrize("rows", [kernel.rows, times.timed_rows, training.rows, graphs.rows])
def test_a_fallback_fails_though_its_numbers_are_right(rows, fuse, monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", fuse)
    row = next(x for x in rows(REHEARSAL) if "AdamW" in x.name)
    result = attempt(row, "stage", REHEARSAL).result
    assert (result.status, bool(result.figures)) == ("failed", True)
    assert result.note.startswith("no kernel took the step")


def test_a_fallback_fails_even_if_explain_does_not_own_up(monkeypatch):
    monkeypatch.setenv("XPOPTIM_FUSE", "foreach")
    monkeypatch.setattr(kernel.xo, "explain", lambda opt: "w AdamW one compiled CPU kernel")
    note = attempt(kernel.rows(REHEARSAL)[1], "kernel", REHEARSAL).result.note
    assert "torch ran aten::_foreach_sqrt" in note


@pytest.mark.parametrize("rows", [kernel.rows, training.rows, graphs.rows])
def test_a_wrong_step_fails(rows, monkeypatch):
    monkeypatch.setattr(optim, "AdamW", optim.Adamax)
    row = next(x for x in rows(REHEARSAL) if "AdamW" in x.name)
    assert "differs from torch's" in attempt(row, "stage", REHEARSAL).result.note


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no GPU")
def test_the_file_is_small_and_says_when_there_is_no_gpu(tmp_path):
    kit = tmp_path / "gpu.pyz"
    subprocess.run([sys.executable, ROOT / "tools/gpu_kit.py", kit], check=True)
    assert kit.stat().st_size < 10e6
    assert "array_api_compat/cupy/__init__.py" in zipfile.ZipFile(kit).namelist()
    words = [sys.executable, kit, "--only", "kernel"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "torch cannot reach cuda" in done.stdout


def test_the_kit_carries_or_asks_for_each_dependency():
    packages, setup = runpy.run_path(ROOT / "tools/gpu_kit.py")["PACKAGES"], {}
    line = next(x for x in (ROOT / "setup.py").read_text().splitlines() if "DEPENDENCIES =" in x)
    exec(line, setup)
    needed = dict(x.split(">=") for x in setup["DEPENDENCIES"])
    assert {name: x for name, x in needed.items() if name not in command._COMPILED} == packages


def test_the_batched_path_moves_little_more_than_torch_s():
    makers = (partial(torch.optim.AdamW, foreach=True), optim.AdamW)
    theirs, ours = (bytes_per_parameter(make, torch.float32, [(8, 4), (3,)]) for make in makers)
    assert theirs == 80
    assert ours <= 88 + 28  # for the three operations that keep g² finite
