"""What a release stored still opens and goes on as it did there, and its calls still work."""

import json
import re
import sys
from functools import cache

import pytest
from released import files, paths, runs, signatures
from released.files import HERE, RELEASES, assert_reaches

OUTCOMES = {release: files.outcomes_in(HERE / release) for release in RELEASES}
STORED = [(release, name) for release in RELEASES for name in OUTCOMES[release]]
FRAMEWORKS = ["torch", "optax", "keras"]
NEW_DEFAULTS = {  # each has a row in CHANGELOG.md
    ("xpoptim.EMA", "debias keyword_only=False"),
    ("xpoptim.adapters.keras.wrap", "compensate keyword_only=True"),
    ("xpoptim.adapters.torch.wrap", "compensate keyword_only=True"),
    ("xpoptim.Muon", "ns_dtype keyword_only=None"),
    *(
        (f"{home}.{rule}", argument)
        for home in ("xpoptim", "xpoptim.adapters.torch")
        for rule, argument in [
            ("NorMuon", "ns_dtype keyword_only=None"),
            ("Shampoo", "precondition_frequency keyword_only=1000"),
            ("Shampoo", "max_precondition_dim keyword_only=8192"),
        ]
    ),
}
NO_TENSORFLOW = "ModuleNotFoundError: No module named 'tensorflow'"


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_run_goes_on_as_it_did(release, name):
    if name.endswith(".cloudpickle") and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle stores bytecode, which only the Python that wrote it can read")
    found = files.outcome(runs.RUNS[name], HERE / release / name)
    assert_reaches(found, OUTCOMES[release][name])


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """Return a function that stores a run once, and gives its file and its outcome."""
    folder = tmp_path_factory.mktemp("today")

    @cache
    def store(name):
        return folder / name, files.outcome(runs.RUNS[name], folder / name, write=True)

    return store


@pytest.mark.parametrize(("release", "name"), STORED)
def test_the_same_program_stores_and_resumes_today(release, name, today):
    assert_reaches(today(name)[1], OUTCOMES[release][name])


@pytest.mark.parametrize("name", runs.RUNS)
def test_what_is_stored_today_names_no_private_path(name, today):
    assert paths.private(paths.named_in([today(name)[0]])) == set()


def test_a_public_function_or_class_is_pickled_by_a_public_path(tmp_path):
    files.store(signatures.functions_and_classes(), file := tmp_path / "names.pickle")
    assert sorted(paths.private(paths.named_in([file]))) == []


def test_a_stored_function_or_class_is_todays():
    loaded, public = files.load(HERE / "8f5c272/names.pickle"), signatures.public()
    assert "xpoptim.clip_by_global_norm" in loaded
    assert [path for path, x in loaded.items() if x is not public[path]] == []


def test_every_old_path_and_stored_name_loads_in_a_new_process():
    """`tests/hosts/libraries` tries those that need TensorFlow."""
    released = paths.private(paths.named_in(HERE.glob("*/**/*")))
    errors = paths.failures(released | paths.table_rows() | paths.stored_names(), FRAMEWORKS)
    assert {path: error for path, error in errors.items() if error != NO_TENSORFLOW} == {}


def test_a_path_that_does_not_load_is_reported():
    errors = paths.failures(["xpoptim:Adam", "xpoptim._nowhere:Adam", "xpoptim.stored:Adam"], [])
    assert errors.keys() == {"xpoptim._nowhere:Adam", "xpoptim.stored:Adam"}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("b1eb281/torch-wrap.pickle", "xpoptim.adapters._torch_wrap:Wrapped"),
        ("8f5c272/mxnet-wrap.pickle", "xpoptim.adapters.mxnet:_Opaque"),
        ("8f5c272/keras-wrap.keras", "xpoptim.adapters.keras._wrap:Wrapped"),
        ("8f5c272/keras-wrap.pickle", "xpoptim.adapters.keras._wrap:Wrapped"),
    ],
)
def test_a_private_path_is_found_in_a_file(name, path):
    assert path in paths.private(paths.named_in([HERE / name]))


def test_a_path_is_found_in_a_file_of_torch(tmp_path):
    files.store({"opt": runs.mixed()}, file := tmp_path / "run.pt")
    assert "xpoptim:Clipped" in paths.named_in([file])


def breaks(old, new):
    """List what a call that fitted the arguments `old` would miss in `new`."""
    old, new = ([re.sub(r"=0\.0$", "=0", a) for a in side] for side in (old, new))
    new = [a.partition("=")[0] if a.partition("=")[0] in old else a for a in new]  # a new default
    named = [a.replace(" positional_or_keyword", " keyword_only") for a in new]
    new = [b if b in old else a for a, b in zip(new, named, strict=True)]  # now by position too
    by_position = [argument for argument in old if " positional" in argument]
    added = [argument for argument in new if argument not in old]
    return [
        *(argument for argument in old if argument not in new),
        *(a for a, b in zip(by_position, new, strict=False) if a != b),
        *(argument for argument in added if "=" not in argument and " var_" not in argument),
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_fits(release):
    released = json.loads((HERE / release / "signatures.json").read_text())
    today = signatures.describe()
    assert released.keys() <= today.keys()
    # A default that was changed on purpose, and has its row in CHANGELOG.md.
    changed = {"compensate keyword_only=False": "compensate keyword_only=None"}
    released = {name: [changed.get(a, a) for a in old or []] for name, old in released.items()}
    found = {name: breaks(old, today[name] or []) for name, old in released.items()}
    found = {name: [x for x in old if (name, x) not in NEW_DEFAULTS] for name, old in found.items()}
    assert {name: broken for name, broken in found.items() if broken} == {}


def test_a_break_is_told_from_an_addition():
    def described(function):
        return breaks(
            signatures.arguments(lambda a, b=1, *, c=2: 0), signatures.arguments(function)
        )

    assert not described(lambda a, b=1, d=0, *, e=3, c=2: 0)
    assert described(lambda a, d=0, b=1, *, c=2: 0)
    assert described(lambda a, b=1, *, c=3: 0)
    assert described(lambda a, b=1, *, c=2, d: 0)
    assert described(lambda a, b=1: 0)
