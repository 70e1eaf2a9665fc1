//! How a script spells things in each framework. A name in braces stands for a value.

use crate::Framework;

pub struct Dialect {
    /// What the script calls the framework's module.
    pub module: &'static str,
    pub imports: &'static str,
    pub full: &'static str,
    pub listed: &'static str,
    pub empty: &'static str,
    pub expanded: &'static str,
    pub reshaped: &'static str,
    pub transposed: &'static str,
    /// Values in other strides, and any view of those.
    pub laid_out: &'static str,
    pub strided: &'static str,
    pub has_nan: &'static str,
    pub has_inf: &'static str,
    pub no_room: &'static str,
    pub bytes: &'static str,
    /// The definitions that a script may need, by their names.
    pub helpers: &'static [(&'static str, &'static str)],
}

const TORCH: Dialect = Dialect {
    module: "torch",
    imports: "import torch",
    full: "torch.full({shape}, {value}, dtype={dtype}, device=device)",
    listed: "torch.tensor({values}, dtype={dtype}, device=device)",
    empty: "torch.empty({shape}, dtype={dtype}, device=device)",
    expanded: "{x}.expand({shape}).contiguous()",
    reshaped: "{x}.reshape({shape})",
    transposed: "{x}.T",
    laid_out: "laid_out({x}, {strides})",
    strided: "laid_out({x}, {own}).as_strided({shape}, {strides}, {offset})",
    has_nan: "{x}.isnan().any()",
    has_inf: "{x}.isinf().any()",
    no_room: "torch.OutOfMemoryError",
    bytes: "torch.empty(size, dtype=torch.uint8, device=device)",
    helpers: &[
        (
            "unpack",
            "def unpack(dtype, shape, text):
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype).reshape(shape).to(device)
",
        ),
        (
            "laid_out",
            "def laid_out(values, strides):
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device).copy_(values)
",
        ),
        (
            "tensors",
            "def tensors(results):
    return [results] if torch.is_tensor(results) else [result for result in results if result is not None]
",
        ),
    ],
};

const STRIDED: (&str, &str) = (
    "strided",
    "def strided(values, own, shape, strides, offset):
    def places(shape, strides):
        return np.tensordot(np.array(strides, int), np.indices(shape), 1)

    values, there, wanted = np.asarray(values), places(values.shape, own), places(shape, strides) + offset
    storage = np.zeros(max(there.max(), wanted.max()) + 1, values.dtype)
    storage[there] = values
    return storage[wanted]
",
);

const PAD_WIDTHS: (&str, &str) = (
    "pad_widths",
    "def pad_widths(x, last_first):
    return [(0, 0)] * (x.ndim - len(last_first) // 2) + list(zip(last_first[-2::-2], last_first[::-2]))
",
);

const JAX: Dialect = Dialect {
    module: "jnp",
    imports: "import jax\nimport jax.numpy as jnp\nimport numpy as np",
    full: "jnp.full({shape}, {value}, {dtype})",
    listed: "jnp.array({values}, {dtype})",
    empty: "jnp.zeros({shape}, {dtype})",
    expanded: "jnp.broadcast_to({x}, {shape})",
    reshaped: "{x}.reshape({shape})",
    transposed: "{x}.T",
    laid_out: "{x}",
    strided: "jnp.asarray(strided({x}, {own}, {shape}, {strides}, {offset}))",
    has_nan: "jnp.isnan({x}).any()",
    has_inf: "jnp.isinf({x}).any()",
    no_room: "MemoryError",
    bytes: "jnp.zeros(size, jnp.uint8)",
    helpers: &[
        (
            "unpack",
            "def unpack(dtype, shape, text):
    return jnp.asarray(np.frombuffer(base64.b64decode(text), dtype).reshape(shape))
",
        ),
        STRIDED,
        PAD_WIDTHS,
    ],
};

const TENSORFLOW: Dialect = Dialect {
    module: "tf",
    imports: "import numpy as np\nimport tensorflow as tf",
    full: "tf.fill({shape}, tf.constant({value}, {dtype}))",
    listed: "tf.constant({values}, {dtype})",
    empty: "tf.zeros({shape}, {dtype})",
    expanded: "tf.broadcast_to({x}, {shape})",
    reshaped: "tf.reshape({x}, {shape})",
    transposed: "tf.transpose({x})",
    laid_out: "{x}",
    strided: "tf.constant(strided({x}, {own}, {shape}, {strides}, {offset}))",
    has_nan: "tf.reduce_any(tf.math.is_nan({x}))",
    has_inf: "tf.reduce_any(tf.math.is_inf({x}))",
    no_room: "MemoryError",
    bytes: "tf.zeros([size], tf.uint8)",
    helpers: &[
        (
            "unpack",
            "def unpack(dtype, shape, text):
    return tf.constant(np.frombuffer(base64.b64decode(text), dtype.as_numpy_dtype).reshape(shape))
",
        ),
        STRIDED,
        PAD_WIDTHS,
        (
            "padded",
            "def padded(x, widths, value):
    grown = tf.pad(x, np.maximum(widths, 0), constant_values=value)
    return grown[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high in widths)]
",
        ),
        (
            "added_at",
            "def added_at(x, places, values):
    flat = tf.tensor_scatter_nd_add(tf.reshape(x, [-1]), places[..., None], values)
    return tf.reshape(flat, x.shape)
",
        ),
        (
            "added_along",
            "def added_along(x, axis, index, values):
    x, values = (tf.experimental.numpy.moveaxis(it, axis, 0) for it in (x, values))
    return tf.experimental.numpy.moveaxis(tf.tensor_scatter_nd_add(x, index[:, None], values), 0, axis)
",
        ),
        (
            "convolved",
            "def convolved(x, kernel, strides, padding, dilation):
    # Both have their channels first here. TensorFlow takes strides or a dilation, and not both.
    axes = list(range(2, x.ndim))
    x = tf.transpose(tf.pad(x, [(0, 0), (0, 0), *zip(padding, padding)]), [0, *axes, 1])
    y = tf.nn.convolution(x, tf.transpose(kernel, [*axes, 1, 0]), dilations=dilation)
    y = tf.transpose(y, [0, x.ndim - 1, *range(1, x.ndim - 1)])
    return y[(..., *(slice(None, None, stride) for stride in strides))]
",
        ),
    ],
};

/// The engine's ops that JAX's and TensorFlow's are lowered to, as each of the two spells them. The names in braces are
/// the op's parameters.
const OPS: &str = include_str!("spellings.txt");

impl Dialect {
    /// The engine has ATen's ops, so its scripts are PyTorch's.
    pub fn of(framework: Framework) -> &'static Dialect {
        match framework {
            Framework::Torch | Framework::Engine => &TORCH,
            Framework::Jax => &JAX,
            Framework::TensorFlow => &TENSORFLOW,
        }
    }
}

/// How a framework whose ops are lowered spells one of the engine's.
pub fn spelling(op: &str, framework: Framework) -> Option<&'static str> {
    let row = OPS.lines().find(|row| row.split(" | ").next() == Some(op))?;
    row.split(" | ").nth(if framework == Framework::Jax { 1 } else { 2 })
}

/// No value has a brace in it.
pub fn filled(template: &str, values: &[(&str, &str)]) -> String {
    values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("{{{name}}}"), value))
}
