//! The values that the columns of a row take.

use serde::Serialize;

/// Ops that the recorder or the debugger has to recognise in a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Special {
    /// It hands one element to the program.
    Item,
    /// Autograd adds up two gradients of one tensor with it.
    Accumulate,
    /// A loss is scaled with it.
    Multiply,
    /// It turns zeros and ones into a mask.
    Log,
    /// It writes its second argument into its first.
    Assign,
    /// The one op that both draws and computes. Its second result is what it drew.
    Dropout,
    /// Data from a list, an array, a file or another process enters through it.
    Import,
    /// Backward begins with it, unless it is given a gradient.
    SeedGradient,
    /// A gradient scaler looks for NaN and Inf with it.
    CheckGradients,
    UpdateScale,
    /// It raises if a solver's status is bad.
    CheckSolver,
    /// It gives its input's values without their graph.
    Detach,
    /// It drops dimensions of size 1.
    Squeeze,
    /// It adds one.
    Unsqueeze,
}

/// How an op squashes its input, as far as that can keep a model from learning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Activation {
    /// It gives 0 and passes no gradient where its input is far below 0.
    Rectifier,
    Sigmoid,
    Tanh,
    Softmax,
    LogSoftmax,
    /// Taken from its input, it gives that input's log-softmax.
    LogSumExp,
    /// It is a loss that begins with a sigmoid of its own.
    SigmoidLoss,
}

/// The values of a parameter outside which an op raises.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Accepts {
    pub parameter: &'static str,
    pub low: f64,
    pub high: f64,
}

/// What an op does with its first argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum FirstArgument {
    Read,
    /// In place, it replaces the values without reading them.
    Overwritten,
    ShapeOnly,
    /// With `beta=0` it is not read.
    ScaledByBeta,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Results {
    Computed,
    /// They share their input's memory, though the schema marks no alias.
    Views,
    /// Memory that nothing has written.
    Unwritten,
    /// It writes a slice of its second argument, and returns that slice and the whole.
    SliceAndWhole,
}

/// How an op treats its lists of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Lists {
    Whole,
    /// It calls a plain op for each tensor.
    Foreach,
    /// One kernel treats each tensor on its own.
    Fused,
}

/// Whether an infinity keeps its sign on the way through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Signs {
    MayFlip,
    Kept,
    /// The first input is added to a product of the others.
    KeptForFirstInput,
    /// Kept unless the op has a negative `alpha`.
    KeptUnlessScaled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Decision {
    /// Of a position, as by `argmax`.
    Choice,
    Order,
    /// Between a tensor and itself or a number, it is a way to test for NaN and Inf.
    Equality,
    Cast,
}

/// How large a result can be, up to a small factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Bound {
    One,
    /// The largest input or number that the op is given.
    Input,
    /// A sum of products, with each input at most once in a product.
    Linear,
    /// Likewise, over this parameter.
    Quotient(&'static str),
    /// Likewise, if the second input is the result of a log-softmax.
    LinearGivenLogs,
    /// A sum of products, with each input at most twice in a product.
    Quadratic,
    /// Quadratic if `ord` is 2.
    Norm,
    /// The largest input over `1 - p`.
    Dropout,
}

/// How small a result can be, for the few ops whose results others count on to be positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Floor {
    Zero,
    /// Zero if `exponent` is 2.
    Square,
    /// The least of `self`, plus `other` if that is a number.
    Shifted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Product {
    Matrix,
    Convolution,
    Attention,
    Recurrent,
    /// Its kernel calls other products, which autocast would see.
    Layer,
}

/// Which elements of its inputs an element of the result depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Dependence {
    Elementwise,
    /// Its last two inputs are multiplied as matrices.
    Matrices,
    /// Each sample of the first input is computed alone, and lies along the first dimension, unless it pads that.
    PerSample,
    /// Its statistics have an element for each channel.
    PerChannel,
    /// It keeps the shape, and mixes along `dim` or `dims`, or else along the last dimensions that it normalises.
    AlongDim,
    /// It reduces along `dim`.
    Reduced,
    /// The result has a vector for each element of the second input.
    Embedded,
    Concatenated,
    Stacked,
    /// The second input has the positions of the first one's rows.
    Picked,
}

/// How an op takes positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Indexing {
    /// The parameter with the positions.
    pub positions: &'static str,
    /// The parameter that they point into.
    pub table: &'static str,
    pub along: Along,
    /// A negative position counts from the end.
    pub wraps: bool,
}

/// Which dimension of a table an op's positions point into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Along {
    Rows,
    Classes,
    /// The one that the op's `dim` names.
    Dim,
    /// The positions are a list, with an entry for each dimension.
    Each,
    Flat,
}

/// The floating-point tensors that an op's derivative needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Saves {
    Inputs,
    Result,
    Both,
    Nothing,
}

/// How a program usually writes the form that works in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Syntax {
    /// `x.relu_()`
    Method,
    /// `x += y`
    Operator,
    /// `x[i] = y`
    Assignment,
}

/// Collectives that are not alike on all ranks, or whose results come in an unusual way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Collective {
    Send,
    Receive,
    /// Several messages, which have no one group.
    Batch,
    Broadcast,
    /// Only the root is written to.
    Gather,
    /// Its results, or the parts of its only one, are what each rank put in, in their order.
    AllGather,
    /// A backend may deliver its result by a copy inside the wait.
    ReduceScatter,
    Barrier,
}
