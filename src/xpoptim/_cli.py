"""The `xpoptim` command."""

import argparse
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

import xpoptim as xo
from xpoptim import __version__, _checkpoint
from xpoptim.conformance import _adapters, _diff, _html, _runner, _subjects, _text
from xpoptim.conformance._backends import DTYPES, KNOWN, PATHS, USUAL
from xpoptim.conformance._foreign import difference, like
from xpoptim.conformance._foreign.identify import identify
from xpoptim.conformance._foreign.subject import Foreign
from xpoptim.conformance._results import Report

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if a check failed, 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console has ε or β
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parser().parse_args(argv)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for module:Class, as `python -m xpoptim` would find it
        command: Callable[[argparse.Namespace], int] = arguments.command
        return command(arguments)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (OSError, ValueError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        print(f"xpoptim: error: {' '.join(message.split())}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="xpoptim", description="The same optimizer on every array library.")
    parser.add_argument("--version", action="version", version=f"xpoptim {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(command=run)
        return subparser

    conformance = command("conformance", _conformance)
    for option, meaning in {
        "--backend": f"{', '.join(KNOWN)}, or any Array API module "
        "(default: those of the first six that are installed)",
        "--optimizer": 'Adam, keras.RMSprop, module:Class or "module:Class(lr=0.1)" '
        "(default: all that are built in)",
        "--path": ", ".join(PATHS),
        "--dtype": ", ".join(DTYPES),
        "--check": f"{', '.join(_runner.DESCRIPTIONS)}; recordings, finite and adapters take a "
        "glob, as in 'recordings:keras.*'",
    }.items():
        conformance.add_argument(
            option, action="extend", nargs="+", default=[], metavar="NAME", help=meaning
        )
    conformance.add_argument(
        "--like",
        metavar="NAME",
        help="such as torch.Adam: replay its recordings through --optimizer, which may then be "
        "another library's",
    )
    conformance.add_argument("--json", type=Path, metavar="FILE", help="write every result")
    conformance.add_argument("--html", type=Path, metavar="FILE", help="write a page with plots")
    conformance.add_argument(
        "-j",
        "--jobs",
        type=int,
        default=min(_cores(), 4),
        metavar="N",
        help="processes to use (default: one per core, at most 4)",
    )
    conformance.add_argument(
        "-v", "--verbose", action="store_true", help="list every failure, not one per check"
    )

    diff = command("diff", _difference)
    diff.add_argument("first", help='such as "keras.RMSprop(momentum=0.9)", or module:Class')
    diff.add_argument("second", help="such as torch.RMSprop")
    command("identify", _identify).add_argument(
        "optimizer", help='module:Class, such as timm.optim:Lamb or "optax:adam(0.1, b2=0.99)"'
    )
    command("list", _list)
    command("inspect", _inspect).add_argument("file", type=Path, metavar="FILE")
    return parser


def _conformance(arguments: argparse.Namespace) -> int:
    """Check optimizers against the real frameworks, and across backends."""
    run = _suite(arguments) if arguments.like is None else _replays(arguments)
    if arguments.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, found {arguments.jobs}")
    outputs = {arguments.json: lambda report: report.to_json(), arguments.html: _html.page}
    outputs.pop(None, None)
    if arguments.json is not None and arguments.json == arguments.html:
        raise ValueError("--json and --html name the same file")
    for path in outputs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()  # find out now, not after the run, that it cannot be written
    report = run()
    for path, render in outputs.items():
        path.write_text(render(report), encoding="utf-8")
    _text.show(report, _console(), verbose=arguments.verbose)
    return 0 if report.passed else _FAILED


def _suite(arguments: argparse.Namespace) -> Callable[[], Report]:
    selection = _selection(arguments)

    def run() -> Report:
        _adapters.choose_keras_backend([*selection.backends, *selection.if_installed])
        with _progress() as progress:
            return _runner.run(selection, progress, arguments.jobs)

    return run


def _replays(arguments: argparse.Namespace) -> Callable[[], Report]:
    checks = [word.partition(":") for word in arguments.check]
    if not arguments.optimizer:
        raise ValueError("--like needs an --optimizer to replay the recordings through")
    if arguments.path or arguments.dtype or any(name != "recordings" for name, _, _ in checks):
        raise ValueError(
            "--like only replays recordings: leave out --path, --dtype and other checks"
        )
    _subjects.dialect_function(arguments.like)
    _choose_keras_backend()
    subjects = [Foreign.parse(spec) for spec in arguments.optimizer]
    for subject in subjects:
        subject.require_backends(arguments.backend)
    globs = [glob or "*" for _, _, glob in checks] or ["*"]
    return lambda: like.run(subjects, arguments.like, globs)


def _choose_keras_backend() -> None:
    """Importing Keras fails unless it finds TensorFlow, or has been told of another backend."""
    if not importlib.util.find_spec("tensorflow"):
        _adapters.choose_keras_backend(USUAL)


def _selection(arguments: argparse.Namespace) -> _runner.Selection:
    def chosen(words: Sequence[str], choices: Iterable[str], what: str) -> list[str]:
        return [_subjects.match(word, choices, what) for word in words] or list(choices)

    checks = [
        _subjects.match(name, _runner.DESCRIPTIONS, "check") + colon + pattern
        for name, colon, pattern in (word.partition(":") for word in arguments.check)
    ]
    return _runner.Selection(
        subjects=_subjects.select_all(arguments.optimizer or _subjects.built_in()),
        backends=arguments.backend,
        # Dask schedules every operation, which would take longer than all the rest.
        if_installed=[] if arguments.backend else USUAL,
        paths=chosen(arguments.path, PATHS, "path"),
        dtypes=chosen(arguments.dtype, DTYPES, "dtype"),
        checks=checks or list(_runner.DESCRIPTIONS),
    )


@contextmanager
def _progress() -> Iterator[_runner.Progress]:
    """Show progress on stderr: a bar on a terminal, and a line per optimizer in a log."""
    console, named = Console(stderr=True), set()

    def log(share: float, name: str) -> None:
        if name not in named:
            named.add(name)
            print(f"[{share:4.0%}] {name}", file=sys.stderr)

    if not console.is_terminal:
        yield log
        return
    label = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label)
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("loading the backends", total=1)
        yield lambda share, name: bar.update(task, completed=share, description=name)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _difference(arguments: argparse.Namespace) -> int:
    """Say how two optimizers differ, and how to get one inside the other's framework."""
    if ":" in arguments.first.partition("(")[0] + arguments.second.partition("(")[0]:
        _choose_keras_backend()
        difference.show(arguments.first, arguments.second, _console())
    else:
        _diff.show(_diff.Difference.of(arguments.first, arguments.second), _console())
    return 0


def _identify(arguments: argparse.Namespace) -> int:
    """Name the rule, switches and values that give another library's numbers."""
    _choose_keras_backend()
    found = identify(Foreign.parse(arguments.optimizer))
    print(found)
    return _FAILED if found.opt is None else 0


def _list(arguments: argparse.Namespace) -> int:
    """Show the optimizers, and the functions of each framework's dialect."""
    kinds = {name: getattr(xo, name) for name in sorted(xo.__all__, key=str.lower)}
    bases = (xo.Optimizer, xo.Rule, xo.Descent)
    sections: dict[str, dict[str, str]] = {"Rules": {}, "Wrappers and whole-model methods": {}}
    rules, others = sections.values()
    for name, kind in kinds.items():
        if isinstance(kind, type) and issubclass(kind, xo.Optimizer) and kind not in bases:
            summary = " ".join((kind.__doc__ or "").partition("\n\n")[0].split())
            (rules if issubclass(kind, xo.Rule) else others)[name] = summary.replace("`", "")
    sections["Dialects, in xpoptim.like"] = {
        name: ", ".join(sorted(getattr(xo.like, name).__all__, key=str.lower))
        for name in xo.like.__all__
    }
    console, width = _console(), max(len(name) for rows in sections.values() for name in rows)
    for title, rows in sections.items():
        table = Table.grid(Column(width=width + 2), Column(overflow="fold"), padding=(0, 2))
        for name, text in rows.items():
            table.add_row(f"  {name}", text)
        console.print(title, style="bold")
        console.print(table)
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    """Describe a checkpoint."""
    print(_checkpoint.describe(arguments.file))
    return 0


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)
