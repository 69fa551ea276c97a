"""Gives the tests and doctests eight CPU devices, before JAX starts."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The tests spend their time compiling small programs. This takes a third off it.
os.environ["XLA_FLAGS"] = "--xla_cpu_opt_preset=FAST_COMPILE"
