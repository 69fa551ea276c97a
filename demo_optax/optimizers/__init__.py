"""The gradient transformations, one file per paper."""
