"""cuDNN's attention on CPU devices: JAX's own wrapper and partitioner, around a plain kernel.

It needs JAX's private modules, which is why it lives among the tests.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir


def _attend(query, key, value, bias, scale, mask_type):
    """JAX gives the kernel a mask as a bias, and no mask as an empty one."""
    assert mask_type == fused.MaskType.CAUSAL
    wide = (x.astype(jnp.float32) for x in (query, key, value))
    options = {"bias": bias.astype(jnp.float32) if bias.size else None, "scale": scale}
    return jax.nn.dot_product_attention(*wide, **options, is_causal=True).astype(query.dtype)


def _forward(query, key, value, bias, *_, scale, mask_type, is_training, **__):
    output = _attend(query, key, value, bias, scale, mask_type)
    batch, tokens, heads, _ = query.shape
    return [output, jnp.zeros((batch, heads, tokens), jnp.float32)] if is_training else [output]


def _backward(query, key, value, bias, *rest, scale, mask_type, variadic_args, **_):
    _, pull_back = jax.vjp(lambda *x: _attend(*x, bias, scale, mask_type), query, key, value)
    _, has_a_gradient_for_the_bias = variadic_args
    return [*pull_back(rest[-1]), *[jnp.zeros_like(bias)] * has_a_gradient_for_the_bias]


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def installed():
    """Meanwhile JAX believes that cuDNN is there."""
    with mock.patch.object(fused, "check_cudnn_version", lambda: 91000):
        yield
