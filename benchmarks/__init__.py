"""Measurements behind docs/methods.md. Run each from the repository root with `python -m`."""
