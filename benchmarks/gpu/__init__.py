"""The GPU kit, which `make gpu-kit` packs into one file. docs/gpu-kit.md is its manual.

`command`, `supervisor`, `report` and `rows` import only the standard library, so that whatever a
GPU does to a worker, they live to write it down. What is checked is in `stages/`.
"""
