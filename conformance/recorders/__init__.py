"""The scripts that run the real frameworks and write `conformance/recordings/`.

They never import xpoptim. Each lists its runs in `RUNS` and imports its framework only to record.
"""
