"""The examples of the docs as scripts, one for each page: today's, and those of each release."""

import contextlib
import re
import runpy
from pathlib import Path

from released.files import HERE, RELEASES

ROOT = HERE.parent.parent
# The folder of tests/hosts whose environment has a library that the main one lacks.
_HOSTS = {
    "libraries": ("tensorflow", "mlx", "paddle", "ndonnx"),
    "mindspore": ("mindspore",),
}


def pages_in(root: Path):
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")])


def examples_in(page: Path):
    """Return the blocks that are marked `python`. Those marked `py` are fragments."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def scripts_in(root: Path):
    """Return each page's examples as one script, under a name for its file."""
    scripts = {}
    for page in pages_in(root):
        if examples := examples_in(page):
            name = page.relative_to(root).with_suffix("").as_posix().removeprefix("docs/")
            scripts[name.replace("/", "-")] = "\n\n".join(examples)
    return scripts


def _host_of(script):
    imported = set(re.findall(r"(?m)^(?:import|from) (\w+)", script))
    return next((host for host, libraries in _HOSTS.items() if imported & {*libraries}), None)


def scripts_for(host):
    """Return the scripts for one environment, None being the main one. Equal ones come once."""
    scripts = scripts_in(ROOT)
    for release in RELEASES:
        for file in sorted(HERE.glob(f"{release}/docs/*.py")):
            if (frozen := file.read_text()) not in scripts.values():
                scripts[f"{release}-{file.stem}"] = frozen
    return {name: script for name, script in scripts.items() if _host_of(script) == host}


def run(script, folder: Path):
    """Run a script in `folder`, from a file: AutoGraph reads the source."""
    file = folder / "example.py"
    file.write_text(script)
    with contextlib.chdir(folder):
        runpy.run_path(str(file), run_name="example")
