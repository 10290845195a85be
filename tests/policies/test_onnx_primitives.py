"""What a user's network may compute, translated and compared with JAX itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from jaxgae import ConfigError
from jaxgae.policies.onnx.export import serialized

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(0, 2, (3, 4, 6)))
# Some repeat, and some lie outside an axis of X.
PLACES = np.int32([[0, 3, 3, -1, 1], [2, 7, 0, 0, -9], [1, 1, 1, 2, 4]])
TABLE, KERNEL = (np.float32(RANDOM.normal(size=x)) for x in ((4, 6), (2, 3, 2, 2)))


def entrywise(x, i):
    names = "abs sign floor ceil round exp exp2 expm1 sin cos tan arctan sinh cosh arcsinh cbrt"
    unit, ties = jnp.tanh(x / 4), jnp.round(2 * x) / 2
    return [
        *(getattr(jnp, name)(x) for name in names.split()),
        *(f(unit) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log1p)),
        *(f(x) for f in (nn.elu, nn.softplus, nn.gelu, nn.leaky_relu, nn.log_sigmoid, jax.nn.mish)),
        *(f(1e-7 * x) * 1e7 for f in (jnp.log1p, jnp.expm1)),
        *(jnp.round(ties), lax.round(ties), jnp.arccosh(2 + x * x), jnp.isfinite(1 / ties)),
        *(x**3, x**-2, jnp.abs(x) ** unit, x % 1.5, lax.clamp(-1.0, x, x[0, 0] + 3)),
        *(nn.gelu(x, approximate=False), jnp.log(lax.erfc(x)), jnp.arctan2(x, x[0])),
    ]


def whole_numbers(x, i):
    large = i.astype(np.uint32) + np.uint32(2**31)
    return [
        *(i // 2, i % 3, i & 5, i | 2, i ^ 3, ~i, i != 1, (i > 0) ^ (i < 2), i * (2**30 + 1)),
        *((100 * i).astype(np.int8) + 0.5, i.astype(np.uint8) * 7 / 2, (1e9 * x).astype(np.int32)),
        *(large, large > np.uint32(2**31), jnp.maximum(large, np.uint32(2**31 + 1)), large.min()),
        *(x.astype(np.float16).astype(np.float32), x.astype(jnp.bfloat16).astype(np.float32)),
        *(i.astype(bool), jnp.maximum(i > 1, i < 0), jnp.where(i > 0, i > 1, i < -1), i @ i),
    ]


def along_axes(x, i):
    return [
        *(f(x, axis=1) for f in (jnp.sum, jnp.prod, jnp.min, jnp.std, jnp.argmax, jnp.argmin)),
        *(x.max(), (x > 0).any(0), (x > -2).all(1), (i > 0).argmax(), i.sum(), nn.softmax(x, 0)),
        *(x.cumsum(1), lax.cumsum(x, 0, reverse=True), lax.cummax(x, 1), x.cumprod(0)),
        *(lax.cummin(x, 0, reverse=True), lax.cumlogsumexp(x, 1), jnp.sort(x, 0), jnp.argsort(i)),
        *(*lax.top_k(x, 2), *lax.top_k(i, 3), jnp.searchsorted(np.sort(TABLE[0]), x[0])),
        *(x @ x.T, TABLE.T @ x, x @ TABLE[0], x[0] @ x[1], jnp.einsum("ab,ab->b", x, TABLE)),
        jax.nn.dot_product_attention(*[x.reshape(4, 2, 3)] * 3, is_causal=True),
    ]


def moves(x, i):
    return [
        *(x.T, x[::-1, 1:5:2], jnp.roll(x, 2, 1), jnp.tile(x, (2, 1)), jnp.repeat(i, 2)),
        *(jnp.stack([x, TABLE], 1), *jnp.unstack(x), *jnp.split(x, [0, 2], 1), jnp.triu(x)),
        *(lax.pad(x, x[0, 0], [(1, -1, 0), (0, 2, 1)]), jnp.pad(x, 1, "edge"), x[:0].sum(0)),
        *(jnp.broadcast_to(i[:, None], (2, 5, 3)), lax.reshape(x, (24,), (1, 0)), jnp.ones(2)),
        lax.switch(i[0], [jnp.sin, jnp.cos, lambda x: TABLE], x),
        lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True)[1],
        lax.fori_loop(0, 3, lambda k, x: jnp.tanh(x) + k, x),
        jax.checkpoint(jnp.tanh)(lax.stop_gradient(x)),
        jax.grad(lambda x: (nn.relu(x) * x).sum())(x),
    ]


def indexing(x, i):
    messages, table = x[np.array([0, 1, 2, 3, 0])], jnp.asarray(TABLE)
    return [
        *(x[i], x[:, i], x[i, i], table[i], x[i[1]], jnp.take(x, i, 1), messages),
        jnp.take_along_axis(x, i[:4, None], 1),
        lax.dynamic_slice(x, (i[1], i[3]), (2, 3)),
        lax.dynamic_update_slice(x, table[:2, :3], (i[1], i[3])),
        *(f(messages, i, 4) for f in (jax.ops.segment_sum, jax.ops.segment_max)),
        *(x.at[i].min(messages / 2), x.at[i].multiply(2.0), table.at[i].add(1.0, mode="clip")),
        *(x.at[:, i[1]].set(0.0), x.at[1:3].set(table[:2]), jnp.zeros(4, bool).at[i].set(True)),
        jax.vmap(lambda row, place: row.at[place].add(1.0))(x, i[:4]),
    ]


def windows(x, i):
    image, layout = jnp.stack([x, x * x / 4], -1)[None], ("NHWC", "HWIO", "NHWC")

    def convolve(image, kernel, *arguments, **options):
        return lax.conv_general_dilated(
            image, kernel, *arguments, dimension_numbers=layout, **options
        )

    return [
        convolve(jnp.concatenate([image, -image]), KERNEL, (2, 1), "SAME", rhs_dilation=(1, 2)),
        convolve(image, KERNEL[:, :, :1], (1, 1), [(0, 1), (-1, 2)], feature_group_count=2),
        lax.conv_transpose(image, KERNEL, (2, 2), "SAME"),
        *(f(image, (2, 3), (2, 2), "SAME") for f in (nn.max_pool, nn.avg_pool)),
        nn.pooling.min_pool(image, (2, 2)),
    ]


def translated(function):
    def by_name(inputs, _):
        return {f"{index:02}": x for index, x in enumerate(function(inputs["x"], inputs["i"]))}

    return serialized(by_name, {"x": X[0], "i": PLACES[0]})


@pytest.mark.parametrize(
    "function", [entrywise, whole_numbers, along_axes, moves, indexing, windows]
)
def test_the_translation_computes_what_jax_does(function):
    onnx.checker.check_model(model := translated(function), full_check=True)
    found = onnxruntime.InferenceSession(model).run(None, {"x": X, "i": PLACES})
    expected = jax.jit(jax.vmap(function))(X, PLACES)
    for index, (own, due) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
        slack = (2e-5, 2e-5) if due.dtype.kind == "f" else (0, 0)
        np.testing.assert_allclose(own, due, *slack, err_msg=f"result {index}", strict=True)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, i: [lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x)], "while"),
        (lambda x, i: [jnp.lexsort((i, -i))], "sort by several keys"),
        (lambda x, i: [jnp.abs(x * 1j)], "complex numbers"),
        (lambda x, i: [jax.random.normal(jax.random.key(i[0]))], "random_bits"),
    ],
)
def test_what_has_no_translation_is_named(function, name):
    with pytest.raises(ConfigError, match=name):
        translated(function)
