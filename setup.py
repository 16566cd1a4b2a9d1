"""The dependencies. They are here since no marker can tell that a Linux has musl for its libc."""

import sysconfig

from setuptools import setup

DEPENDENCIES = ["array-api-compat>=1.16", "ml_dtypes>=0.2", "numpy>=1.26", "rich>=13"]

# Only where there is a wheel: building llvmlite takes a whole LLVM, and steps run without it.
LLVMLITE = [
    "llvmlite>=0.45; sys_platform == 'linux' and platform_machine in 'x86_64 aarch64'",
    "llvmlite>=0.45; sys_platform == 'win32' and platform_machine == 'AMD64'",
    "llvmlite>=0.45; sys_platform == 'darwin' and platform_machine == 'arm64'",
    "llvmlite==0.45.*; sys_platform == 'darwin' and platform_machine == 'x86_64'"
    " and python_version < '3.14'",
]

is_musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
setup(install_requires=DEPENDENCIES + ([] if is_musl else LLVMLITE))
