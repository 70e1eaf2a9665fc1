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
    ],
};

/// The engine's ops that JAX's and TensorFlow's are lowered to, as each of the two spells them. The names in braces are
/// the op's parameters.
const OPS: &str = "
abs | jnp.abs({self}) | tf.abs({self})
acos | jnp.arccos({self}) | tf.acos({self})
acosh | jnp.arccosh({self}) | tf.acosh({self})
add | {self} + {other} | {self} + {other}
amax | jnp.max({self}, tuple({dim}), keepdims={keepdim}) | tf.reduce_max({self}, {dim}, {keepdim})
amin | jnp.min({self}, tuple({dim}), keepdims={keepdim}) | tf.reduce_min({self}, {dim}, {keepdim})
asin | jnp.arcsin({self}) | tf.asin({self})
atan2 | jnp.arctan2({self}, {other}) | tf.atan2({self}, {other})
atanh | jnp.arctanh({self}) | tf.atanh({self})
bmm | {self} @ {mat2} | {self} @ {mat2}
cat | jnp.concatenate({tensors}, {dim}) | tf.concat({tensors}, {dim})
clone | {self} | {self}
cos | jnp.cos({self}) | tf.cos({self})
cosh | jnp.cosh({self}) | tf.cosh({self})
cumprod | jnp.cumprod({self}, {dim}) | tf.math.cumprod({self}, {dim})
cumsum | jnp.cumsum({self}, {dim}) | tf.cumsum({self}, {dim})
digamma | jax.lax.digamma({self}) | tf.math.digamma({self})
div | {self} / {other} | {self} / {other}
eq | {self} == {other} | {self} == {other}
erf | jax.lax.erf({self}) | tf.math.erf({self})
erfinv | jax.lax.erf_inv({self}) | tf.math.erfinv({self})
exp | jnp.exp({self}) | tf.exp({self})
expm1 | jnp.expm1({self}) | tf.math.expm1({self})
full | jnp.full({size}, {fill_value}, {dtype}) | tf.fill({size}, tf.constant({fill_value}, {dtype}))
ge | {self} >= {other} | {self} >= {other}
gt | {self} > {other} | {self} > {other}
index_select | jnp.take({self}, {index}, {dim}) | tf.gather({self}, {index}, axis={dim})
le | {self} <= {other} | {self} <= {other}
lgamma | jax.lax.lgamma({self}) | tf.math.lgamma({self})
log | jnp.log({self}) | tf.math.log({self})
log1p | jnp.log1p({self}) | tf.math.log1p({self})
log_softmax | jax.nn.log_softmax({self}, {dim}) | tf.nn.log_softmax({self}, {dim})
lt | {self} < {other} | {self} < {other}
maximum | jnp.maximum({self}, {other}) | tf.maximum({self}, {other})
mean | jnp.mean({self}, tuple({dim}), keepdims={keepdim}) | tf.reduce_mean({self}, {dim}, {keepdim})
minimum | jnp.minimum({self}, {other}) | tf.minimum({self}, {other})
mm | {self} @ {mat2} | {self} @ {mat2}
mul | {self} * {other} | {self} * {other}
ne | {self} != {other} | {self} != {other}
neg | -{self} | -{self}
pow | jnp.power({self}, {exponent}) | tf.pow({self}, {exponent})
reciprocal | 1 / {self} | tf.math.reciprocal({self})
relu | jax.nn.relu({self}) | tf.nn.relu({self})
rsqrt | jax.lax.rsqrt({self}) | tf.math.rsqrt({self})
sigmoid | jax.nn.sigmoid({self}) | tf.sigmoid({self})
sin | jnp.sin({self}) | tf.sin({self})
sinh | jnp.sinh({self}) | tf.sinh({self})
softmax | jax.nn.softmax({self}, {dim}) | tf.nn.softmax({self}, {dim})
sqrt | jnp.sqrt({self}) | tf.sqrt({self})
stack | jnp.stack({tensors}, {dim}) | tf.stack({tensors}, {dim})
sub | {self} - {other} | {self} - {other}
sum | jnp.sum({self}, tuple({dim}), keepdims={keepdim}) | tf.reduce_sum({self}, {dim}, {keepdim})
tan | jnp.tan({self}) | tf.tan({self})
tanh | jnp.tanh({self}) | tf.tanh({self})
to_copy | {self}.astype({dtype}) | tf.cast({self}, {dtype})
where | jnp.where({condition}, {self}, {other}) | tf.where({condition}, {self}, {other})
";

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
