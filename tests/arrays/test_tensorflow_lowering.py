"""TensorFlow's ops on the engine, against TensorFlow itself."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from lowering import EDGES, assert_engine_agrees, floats, indices

raw = tf.raw_ops
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Erfinv Exp Expm1 Floor IsFinite IsInf
    IsNan Lgamma Log Log1p Neg Reciprocal Round Rsqrt Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh"""
BINARY = """AddV2 Div DivNoNan Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul MulNoNan NotEqual Pow
    RealDiv SquaredDifference Sub Xdivy Xlogy"""
PAIRS, IMAGES, VOLUMES = np.meshgrid(EDGES, EDGES), floats(2, 7, 6, 4), floats(1, 4, 5, 4, 2)


def by_position(name, *parameters):
    return lambda *inputs: getattr(raw, name)(**dict(zip(parameters, inputs, strict=True)))


def batch_norm(is_training):
    def normalised(x, vector):
        more = {"is_training": is_training, "exponential_avg_factor": 0.3}
        y, *moving = tf.compat.v1.nn.fused_batch_norm(x, vector, -vector, vector, tf.abs(vector), **more)
        return [y, *map(tf.stop_gradient, moving)]

    return normalised, IMAGES, floats(4)


AT_EDGES = {
    **{name: (by_position(name, "x"), EDGES) for name in UNARY.split()},
    **{
        name: (by_position(name, "features"), EDGES)
        for name in ["Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus"]
    },
    **{name: (by_position(name, "x", "y"), *PAIRS) for name in BINARY.split()},
    **{f"{name}Grad": (by_position(f"{name}Grad", "y", "dy"), *PAIRS) for name in ["Sqrt", "Rsqrt", "Reciprocal"]},
    **{name: (by_position(name, "gradients", "features"), *PAIRS) for name in ["ReluGrad", "Relu6Grad"]},
    # What it gives at 0 has changed between versions.
    "Digamma": (by_position("Digamma", "x"), EDGES[2:]),
    "casts": (lambda x: [tf.cast(x, it) for it in (tf.half, tf.bfloat16, tf.bool)], EDGES),
    "reductions": (
        lambda x: [it(x, 1) for it in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_prod)],
        EDGES.reshape(7, 2),
    ),
    "softmax": (lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x)], EDGES.reshape(7, 2)),
    "integers": (
        lambda a, b: [a // b, a % b, tf.argmax(a), tf.reduce_all(a > b), (a > 0) & (b > 0), tf.one_hot(a, 3, axis=0)],
        indices(9, 8) - 4,
        np.int32([-3, 2] * 4),
    ),
}
WITH_GRADIENTS = {
    "products": (
        lambda a, b: [a[0] @ b[0], a @ b, a @ b[0], tf.matmul(a, a, transpose_a=True)],
        floats(2, 3, 4),
        floats(2, 4, 5),
    ),
    "einsum": (
        lambda a, b: [tf.einsum(it, a, b) for it in ("bij,bjk->kbi", "...j,kjl->...l", "bij,bjk->b")],
        floats(2, 3, 4),
        floats(2, 4, 5),
    ),
    "views": (
        lambda x: [
            -tf.reshape(tf.transpose(x), [-1]),
            -x[1:, None, ::2],
            -tf.split(x, [1, -1], 1)[1],
            -tf.unstack(x)[2],
        ],
        floats(4, 6),
    ),
    "moves": (
        lambda x: [x[::-1, 1], tf.tile(x, (2, 1)), tf.stack([x, x], 1), tf.concat([x, -x], -1), tf.reverse(x, [1])],
        floats(4, 6),
    ),
    "pads": (
        lambda x: [tf.pad(x, [[1, 0], [0, 2]]), tf.linalg.band_part(x, 1, 0)],
        floats(4, 6),
    ),
    "lookups": (
        lambda x, at: [tf.gather(x, at), tf.gather(x, at, axis=1), tf.gather_nd(x, at), tf.gather(x, at, batch_dims=1)],
        floats(4, 6),
        indices(4, 4, 2),
    ),
    "scatters": (
        lambda x, at: [tf.tensor_scatter_nd_update(x, at, -x[:2]), tf.tensor_scatter_nd_add(x, at, x[:2])],
        floats(4, 6),
        np.int32([[2], [0]]),
    ),
    "scans": (lambda x: [tf.cumsum(x, 1), tf.cumsum(x, 0, True, True), tf.math.cumprod(x, 1, True)], floats(4, 6)),
    "choices": (
        lambda x: [tf.where(x > 0, x, 2.0), tf.compat.v1.where(x[:, 0] > 0, x, -x), tf.clip_by_value(x, 0, 1)],
        floats(4, 6),
    ),
    "activations": (
        lambda x: [
            it(x) for it in (tf.nn.elu, tf.nn.selu, tf.nn.softplus, tf.nn.leaky_relu, tf.tanh, tf.sigmoid, tf.nn.gelu)
        ],
        floats(4, 6),
    ),
    "losses": (
        lambda x, at: [
            tf.nn.sparse_softmax_cross_entropy_with_logits(at, x),
            tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(at, 6), x),
            tf.nn.l2_loss(x),
        ],
        floats(4, 6),
        indices(6, 4),
    ),
    "bias": (tf.nn.bias_add, IMAGES, floats(4)),
    "convolution": (functools.partial(tf.nn.conv2d, strides=[2, 2], padding="SAME"), IMAGES, floats(3, 2, 4, 3)),
    "padded convolution": (
        functools.partial(tf.nn.conv2d, strides=1, padding=[[0, 0], [2, 0], [1, 1], [0, 0]]),
        IMAGES,
        floats(3, 2, 4, 3),
    ),
    "depthwise convolution": (
        functools.partial(tf.nn.depthwise_conv2d, strides=[1, 2, 2, 1], padding="VALID"),
        IMAGES,
        floats(3, 2, 4, 2),
    ),
    "convolution of volumes": (
        functools.partial(tf.nn.conv3d, strides=[1, 1, 2, 1, 1], padding="SAME"),
        VOLUMES,
        floats(2, 3, 2, 2, 3),
    ),
    "pooling": (
        lambda x: [it(x, 3, 2, padding) for it in (tf.nn.max_pool, tf.nn.avg_pool) for padding in ("SAME", "VALID")],
        IMAGES,
    ),
    "pooling of volumes": (lambda x: [it(x, 2, 2, "SAME") for it in (tf.nn.max_pool, tf.nn.avg_pool)], VOLUMES),
    "batch norm": batch_norm(is_training=True),
    "frozen batch norm": batch_norm(is_training=False),
    "loop": (lambda x: tf.scan(lambda it, row: it * row + 1, x), floats(4, 3)),
    "switch": (lambda x, at: tf.switch_case(at, [lambda: tf.sin(x), lambda: tf.cos(x)]), floats(3), np.int32(1)),
}


def with_gradients(function, *inputs):
    watched = [it for it in inputs if it.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(watched)
        results = tf.nest.flatten(function(*inputs))
    weights = [tf.reshape(tf.sin(tf.range(tf.size(it), dtype=it.dtype)), tf.shape(it)) for it in results]
    return results + [tf.convert_to_tensor(it) for it in tape.gradient(results, watched, weights) if it is not None]


@pytest.mark.parametrize("samples", [AT_EDGES, WITH_GRADIENTS], ids=["at edges", "with gradients"])
def test_the_engine_gives_what_tensorflow_does(samples):
    def results_of(function, *inputs):
        return tf.nest.flatten(function(*inputs)) if samples is AT_EDGES else with_gradients(function, *inputs)

    @tf.function(autograph=False)
    def run(all_inputs):
        results = [
            results_of(function, *inputs) for (function, *_), inputs in zip(samples.values(), all_inputs, strict=True)
        ]
        return results, with_gradients(tf.sin, all_inputs[0][0])

    tensors = [list(map(tf.constant, inputs)) for _, *inputs in samples.values()]
    assert_engine_agrees(lambda: run(tensors)[0], samples)
