#!/usr/bin/env bash
# Install the package in each supported way, in a clean environment outside the checkout, and take
# a fused step there with NumPy as the only array library.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A copy of the working tree, so that builds leave nothing behind and see no stale files.
mkdir source
git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from - -cf - | tar -C source -xf -
git -C source init -q
git -C source add -A
git -C source -c user.name=check -c user.email=check@example.invalid commit -qm check

"$root/.venv/bin/python" -m build --outdir dist source > build.log || { cat build.log; exit 1; }
"$root/.venv/bin/python" -m venv env

check() {
    env/bin/python -m pip install -q --no-compile "$@"
    env/bin/python - <<'PYTHON'
import importlib.util
from pathlib import Path

import numpy as np

import xpoptim as xo
from xpoptim.adapters import tensorlayer

assert not any(map(importlib.util.find_spec, ("torch", "jax")))
assert Path(xo.__file__).with_name("py.typed").exists()
weight = np.ones(3, "float32")
assert "fused" in xo.explain(xo.like.torch.Adam(), weight)
tensorlayer.wrap(xo.Adam(0.1)).apply_gradients([(np.ones(3), weight)])
assert np.allclose(weight, 0.9), weight
PYTHON
    env/bin/xpoptim conformance --optimizer SGD > conformance.log || { cat conformance.log; exit 1; }
    env/bin/python -m pip uninstall -qy xpoptim
    echo "ok: pip install $*"
}

check dist/*.whl
check ./source
check -e ./source
check "git+file://$work/source"

# The README's examples need torch. The checkout's environment lends it, behind the wheel's own.
env/bin/python -m pip install -q --no-compile dist/*.whl
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$root/.venv/bin/python" -c "$packages" > "$(env/bin/python -c "$packages")/lent.pth"
sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" > readme.py
echo "assert xo.__file__.startswith('$(pwd -P)/env/'), xo.__file__" >> readme.py
env/bin/python readme.py
echo "ok: the README's examples, from the wheel"
