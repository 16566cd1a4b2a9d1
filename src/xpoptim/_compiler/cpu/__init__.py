"""The CPU lowering: LLVM IR for raw buffers, compiled with llvmlite."""
