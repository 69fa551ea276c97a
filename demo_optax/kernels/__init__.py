"""The array maths of the optimizers. It knows nothing of a model, and has no collectives.

Among their code, only this package chooses between implementations by platform.
"""
