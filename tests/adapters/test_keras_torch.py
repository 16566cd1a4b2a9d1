"""A process has one Keras backend, so the tests run on torch in another."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_the_torch_backend():
    tests = [Path(__file__).with_name(f"test_keras{part}.py") for part in ("", "_evaluation")]
    tests.append(Path(__file__).parents[1] / "laws/test_shipping_keras.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
