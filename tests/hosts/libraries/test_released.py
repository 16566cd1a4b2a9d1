"""What a release stored from TensorFlow still resumes, and the docs' examples that need it run."""

import pytest
from released import files, pages, paths
from released.in_tensorflow import RUNS

FOLDER = files.HERE / "8f5c272/tensorflow"
OUTCOMES = files.outcomes_in(FOLDER)
SCRIPTS = pages.scripts_for("libraries")


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_stored_run_goes_on_as_it_did(name):
    files.assert_reaches(files.outcome(RUNS[name], FOLDER / name), OUTCOMES[name])


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_same_program_stores_and_resumes_today(name, tmp_path):
    files.assert_reaches(files.outcome(RUNS[name], tmp_path / name, write=True), OUTCOMES[name])
    assert paths.private(paths.named_in(tmp_path.iterdir())) == set()


def test_what_its_files_name_loads_in_a_new_process(tmp_path):
    files.outcome(RUNS["wrap.pickle"], tmp_path / "wrap.pickle", write=True)
    named = paths.named_in([*FOLDER.iterdir(), *tmp_path.iterdir()])
    assert paths.failures(named, ["tensorflow"]) == {}


@pytest.mark.parametrize("page", SCRIPTS)
def test_examples_run(page, tmp_path):
    pages.run(SCRIPTS[page], tmp_path)
