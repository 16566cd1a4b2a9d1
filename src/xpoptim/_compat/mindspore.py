"""All that is used of MindSpore's private names."""

from collections.abc import Sequence

from mindspore._c_expression import pi_jit_set_context


def skip_in_bytecode_capture(folders: Sequence[str]) -> None:
    """Have the code in these folders run between two graphs, and not be compiled itself."""
    pi_jit_set_context(skip_files=tuple(folders))
