"""The errors that a user can mend, which are shown as one line."""

import jax

EXPECTED = (ValueError, OSError, RuntimeError)


def in_words(error: Exception) -> str:
    # A full disk is RESOURCE_EXHAUSTED too, in the words of Orbax.
    if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
        return f"{error}\nThe devices are out of memory. Lower --micro-batch, or use more of them."
    return str(error)
