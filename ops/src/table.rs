//! The table. An op's name stands in it once, and ops that are alike in every column share a row.
//!
//! Rows go by ATen's names, as the engine's ops do, and stand for every overload and for the in-place and `foreach`
//! forms. `tests/ops/test_op_table.py` checks them against what PyTorch's ops do.

use crate::Derivative::*;
use crate::Remedy::*;
use crate::columns::*;
use crate::{Hazard, Traits};

const INF: f64 = f64::INFINITY;

const fn divides(numerator: Option<&'static str>, divisor: &'static str) -> Hazard {
    Hazard::Divides { numerator, divisor }
}

const fn domain(parameter: &'static str, low: f64, high: f64, poles: &'static [f64]) -> Hazard {
    Hazard::Domain { parameter, low, high, poles }
}

const fn index(positions: &'static str, table: &'static str, along: Along) -> Indexing {
    Indexing { positions, table, along, wraps: false }
}

const fn wrapping(positions: &'static str, along: Along) -> Indexing {
    Indexing { wraps: true, ..index(positions, "self", along) }
}

const fn within(parameter: &'static str, low: f64, high: f64) -> Accepts {
    Accepts { parameter, low, high }
}

const OP: Traits = Traits::UNKNOWN;
const MOVE: Traits = OP.moves().signs(Signs::Kept).bound(Bound::Input);
const SHUFFLE: Traits = MOVE.saves(Saves::Nothing);
const SELECT: Traits = MOVE.selects();
const CAST: Traits = SHUFFLE.copies().pointwise().decides(Decision::Cast);
const CONSTANT: Traits = OP.bound(Bound::One);
const RANDOM: Traits = OP.random(&[]);
const DRAW: Traits = RANDOM.first(FirstArgument::Overwritten);
const RECTIFIER: Traits = OP.activation(Activation::Rectifier).bound(Bound::Input);
const LINEAR: Traits = OP.bound(Bound::Linear);
const ARITHMETIC: Traits = LINEAR.syntax(Syntax::Operator);
const ADD: Traits =
    ARITHMETIC.signs(Signs::KeptUnlessScaled).floor(Floor::Shifted).takes_epsilon().saves(Saves::Nothing);
const QUOTIENT: Traits = OP.fails(divides(Some("self"), "other"), ClampDivisor);
const LOG: Traits = OP.fails(domain("self", 0.0, INF, &[0.0]), ClampBeforeLog).derivative(DividesByInput);
const OF_POSITIVE: Traits = OP.fails(domain("self", 0.0, INF, &[0.0]), KeepPositive);
const OF_PROBABILITY: Traits = OP.fails(domain("self", 0.0, 1.0, &[0.0, 1.0]), ClampProbability);
const EXPONENTIAL: Traits = OP.fails(Hazard::Exponential, StayInLogSpace);
const LOG_SUM: Traits = OP.signs(Signs::Kept).derivative(SubtractsResult);
const CLAMP: Traits = OP.signs(Signs::Kept).bound(Bound::Input);
const REDUCTION: Traits = OP.rows(Dependence::Reduced);
const SUM: Traits = LINEAR.signs(Signs::Kept).saves(Saves::Nothing);
const AVERAGE: Traits = OP.fails(Hazard::Averages, SkipEmptyTerm);
const VARIANCE: Traits = OP.fails(Hazard::AveragesDeviations, SkipEmptyTerm);
const CHOICE: Traits = OP.decides(Decision::Choice);
const PRODUCT: Traits = OP.fails(Hazard::Product, FillMask);
const MATRIX: Traits = OP.product(Product::Matrix);
const MATMUL: Traits = PRODUCT.product(Product::Matrix).bound(Bound::Linear).rows(Dependence::Matrices);
const ADD_TO_PRODUCT: Traits = OP.signs(Signs::KeptForFirstInput).first(FirstArgument::ScaledByBeta);
const CONVOLUTION: Traits = OP.product(Product::Convolution);
const SOFTMAX: Traits = OP.fails(Hazard::Softmax, UnmaskOnePosition);
const SHARES: Traits = SOFTMAX.bound(Bound::One).floor(Floor::Zero).rows(Dependence::AlongDim).saves(Saves::Result);
const ATTENTION_KERNEL: Traits = OP.product(Product::Attention).random(&["dropout_p"]);
const ATTENTION: Traits = ATTENTION_KERNEL.fails(Hazard::Softmax, UnmaskOnePosition);
const FUSED_ATTENTION: Traits = ATTENTION.rows(Dependence::PerSample).saves(Saves::Both);
const RNN: Traits = OP.product(Product::Recurrent);
const STACKED_RNN: Traits = RNN.random(&["dropout", "train"]).scratch(&[3, 4]).saves(Saves::Both);
const NORM: Traits = OP.fails(Hazard::Normalises, RaiseEpsilon);
const RUNNING: &[&str] = &["running_mean", "running_var"];
const LOSS: Traits = OP.is_loss();
const MEAN_LOSS: Traits = AVERAGE.is_loss();
const CLASS_LOSS: Traits = LOSS.fails(Hazard::AveragesTargets, DropSamplesWithoutTarget);
const FACTORISATION: Traits = OP.fails_by_library();
const SOLVER: Traits = FACTORISATION.fails(Hazard::Solves, AddToDiagonal);
const ALONG_DIM: Indexing = index("index", "self", Along::Dim);
const ALONG_EACH: Indexing = wrapping("indices", Along::Each);
const CLASSES: Indexing = index("target", "self", Along::Classes);
const TABLE_ROWS: Indexing = index("indices", "weight", Along::Rows);

macro_rules! table {
    ($($($name:ident)|+ = $row:expr;)*) => {
        static TABLE: &[(&[&str], Traits)] = &[$((&[$(stringify!($name)),+], $row)),*];
    };
}

/// Each op's name, with its row.
pub fn rows() -> impl Iterator<Item = (&'static str, &'static Traits)> {
    TABLE.iter().flat_map(|(names, row)| names.iter().map(move |&name| (name, row)))
}

table! {
    // Making tensors
    empty | empty_strided | empty_permuted = OP.results(Results::Unwritten);
    empty_like | new_empty | new_empty_strided = OP.results(Results::Unwritten).first(FirstArgument::ShapeOnly);
    ones = CONSTANT;
    zeros = CONSTANT.makes_state();
    new_ones | new_zeros = CONSTANT.first(FirstArgument::ShapeOnly);
    ones_like = CONSTANT.first(FirstArgument::ShapeOnly).special(Special::SeedGradient);
    zeros_like = CONSTANT.first(FirstArgument::ShapeOnly).makes_state();
    zero = CONSTANT.first(FirstArgument::Overwritten).saves(Saves::Nothing).syntax(Syntax::Assignment);
    full | scalar_tensor = MOVE;
    new_full = MOVE.first(FirstArgument::ShapeOnly);
    full_like = MOVE.first(FirstArgument::ShapeOnly).makes_state();
    fill = SHUFFLE.first(FirstArgument::Overwritten).syntax(Syntax::Assignment);
    lift_fresh | set = OP.special(Special::Import);
    lift_fresh_copy = MOVE.copies().special(Special::Import);

    // Random numbers
    rand | randn | randint | randperm | binomial | standard_gamma | sample_dirichlet = RANDOM;
    multinomial | poisson = RANDOM.accepts(&[within("self", 0.0, INF)]);
    rand_like | randn_like | randint_like = RANDOM.first(FirstArgument::ShapeOnly);
    cauchy | exponential | geometric | log_normal | random | uniform = DRAW;
    bernoulli = DRAW.accepts(&[within("self", 0.0, 1.0), within("p", 0.0, 1.0)]);
    normal = DRAW.accepts(&[within("std", 0.0, INF)]);
    native_dropout
        = OP.random(&["train"]).special(Special::Dropout).bound(Bound::Dropout).rows(Dependence::Elementwise).saves(Saves::Nothing);
    rrelu_with_noise | rrelu_with_noise_functional = OP.random(&["training"]);

    // Views, and questions about a tensor
    unsafe_view | unsafe_split | unsafe_split_with_sizes | unsafe_chunk | reshape_alias | record_stream = OP.results(Results::Views);
    detach = OP.special(Special::Detach);
    squeeze = OP.special(Special::Squeeze);
    unsqueeze = OP.special(Special::Unsqueeze);
    is_same_size | is_pinned = OP.first(FirstArgument::ShapeOnly);
    local_scalar_dense | item = OP.special(Special::Item).saves(Saves::Nothing);

    // Moving values
    clone = SHUFFLE.copies().makes_state().rows(Dependence::Elementwise);
    pin_memory = SHUFFLE.copies().rows(Dependence::Elementwise);
    copy = CAST.special(Special::Assign).first(FirstArgument::Overwritten).syntax(Syntax::Assignment);
    to_copy = CAST;
    to | type_as = MOVE.decides(Decision::Cast);
    contiguous | reshape | repeat_interleave | diag_embed | masked_scatter | split_with_sizes_copy | chunk_cat = MOVE;
    slice_scatter | select_scatter | diagonal_scatter | slice_backward | select_backward = MOVE;
    repeat | roll | tril | triu | where = SHUFFLE;
    cat = SHUFFLE.rows(Dependence::Concatenated);
    stack = SHUFFLE.rows(Dependence::Stacked);
    flip = SHUFFLE.rows(Dependence::AlongDim);
    masked_fill = SHUFFLE.rows(Dependence::Elementwise);
    constant_pad_nd = SHUFFLE.rows(Dependence::PerSample);
    reflection_pad1d | reflection_pad2d = MOVE.rows(Dependence::PerSample);
    replication_pad1d | replication_pad2d = MOVE;

    // Indexing
    index = SELECT.indexing(ALONG_EACH).rows(Dependence::Picked).saves(Saves::Nothing);
    unsafe_index = SELECT.indexing(ALONG_EACH);
    index_select = SELECT.indexing(ALONG_DIM).rows(Dependence::Picked).saves(Saves::Nothing);
    gather = SELECT.indexing(ALONG_DIM);
    take = SELECT.indexing(wrapping("index", Along::Flat));
    masked_select = SELECT;
    embedding = SELECT.indexing(TABLE_ROWS).rows(Dependence::Embedded).saves(Saves::Nothing);
    embedding_bag | embedding_bag_forward_only = OP.indexing(TABLE_ROWS).scratch(&[1, 2, 3]);
    embedding_renorm = OP.indexing(wrapping("indices", Along::Rows));
    index_put = SHUFFLE.indexing(ALONG_EACH).syntax(Syntax::Assignment);
    index_put_impl | unsafe_index_put = MOVE.indexing(ALONG_EACH);
    index_copy = MOVE.indexing(ALONG_DIM);
    index_fill = MOVE.indexing(wrapping("index", Along::Dim));
    index_add = LINEAR.signs(Signs::KeptUnlessScaled).indexing(ALONG_DIM);
    scatter = SHUFFLE.indexing(ALONG_DIM);
    scatter_add = SUM.indexing(ALONG_DIM);
    index_reduce | scatter_reduce = OP.indexing(ALONG_DIM).saves(Saves::Both);
    put = OP.indexing(wrapping("index", Along::Flat));

    // Arithmetic
    add = ADD;
    add_tensors = ADD.special(Special::Accumulate);
    sub = ARITHMETIC.saves(Saves::Nothing);
    rsub = LINEAR.saves(Saves::Nothing);
    neg = OP.bound(Bound::Input).saves(Saves::Nothing);
    abs = OP.bound(Bound::Input).floor(Floor::Zero);
    sign = OP.bound(Bound::One);
    sgn = OP.bound(Bound::One).saves(Saves::Both);
    lerp = LINEAR;
    mul = ARITHMETIC.fails(Hazard::Product, FillMask).special(Special::Multiply);
    addcmul = PRODUCT.bound(Bound::Linear).signs(Signs::KeptForFirstInput);
    div = QUOTIENT.bound(Bound::Quotient("other")).derivative(DividesByDivisor).syntax(Syntax::Operator);
    true_divide | floor_divide | remainder | fmod = QUOTIENT;
    addcdiv = OP.fails(divides(Some("tensor1"), "tensor2"), AddToDivisor).bound(Bound::Quotient("tensor2"))
        .signs(Signs::KeptForFirstInput);
    reciprocal = OP.fails(divides(None, "self"), ClampBeforeReciprocal).bound(Bound::Quotient("self"))
        .derivative(DividesByDivisor).saves(Saves::Result);
    clamp | clamp_min = CLAMP.takes_epsilon();
    clamp_max | maximum | minimum = CLAMP;
    nan_to_num = OP.drops_nan();

    // Powers, logarithms and other functions
    pow = OP.fails(Hazard::Power, ClampBase).derivative(LowersExponent).floor(Floor::Square).saves(Saves::Both);
    sqrt = OP.fails(domain("self", 0.0, INF, &[]), ClampBeforeRoot).derivative(DividesByResult).saves(Saves::Result);
    rsqrt = OP.fails(domain("self", 0.0, INF, &[0.0]), AddBeforeRoot).derivative(CubesResult).saves(Saves::Result);
    exp = EXPONENTIAL.floor(Floor::Zero).saves(Saves::Result);
    exp2 | expm1 = EXPONENTIAL.saves(Saves::Result);
    sinh | cosh = EXPONENTIAL;
    log = LOG.special(Special::Log);
    log2 | log10 = LOG;
    log1p = OP.fails(domain("self", -1.0, INF, &[-1.0]), ClampAboveMinusOne);
    xlogy = OP.fails(domain("other", 0.0, INF, &[0.0]), ClampLogArgument).derivative(DividesByInput);
    logaddexp = LOG_SUM;
    special_xlog1py = OP.fails(domain("other", -1.0, INF, &[-1.0]), ClampAboveMinusOne);
    logit | logit_backward = OF_PROBABILITY;
    special_ndtri = OF_PROBABILITY.saves(Saves::Both);
    igamma | igammac = OP.fails(domain("other", 0.0, INF, &[]), KeepPositive);
    special_zeta = OP.fails(domain("self", 1.0, INF, &[1.0]), ClampAboveOne);
    special_bessel_y0 | special_modified_bessel_k0 = OF_POSITIVE;
    special_scaled_modified_bessel_k0 | special_scaled_modified_bessel_k1
        = OP.fails(domain("x", 0.0, INF, &[0.0]), KeepPositive);
    special_bessel_y1 | special_modified_bessel_k1 = OF_POSITIVE.saves(Saves::Both);
    special_bessel_j1 | special_modified_bessel_i1 | special_i0e | special_i1 | special_i1e | special_erfcx
        | special_log_ndtr | copysign | ldexp = OP.saves(Saves::Both);
    lgamma | digamma | polygamma = OP.fails(domain("self", -INF, INF, &[0.0]), KeepPositive);
    sin | cos | erf = OP.bound(Bound::One);
    tan = OP.saves(Saves::Result);
    acos | asin = OP.fails(domain("self", -1.0, 1.0, &[]), ClampCosine).derivative(InfiniteAtOne);
    acosh = OP.fails(domain("self", 1.0, INF, &[]), ClampAboveOne).derivative(InfiniteAtOne);
    atanh = OP.fails(domain("self", -1.0, 1.0, &[-1.0, 1.0]), ClampInsideOne).derivative(InfiniteAtOne);
    erfinv = OP.fails(domain("self", -1.0, 1.0, &[-1.0, 1.0]), ClampInsideOne).saves(Saves::Both);
    atan2 | angle = OP.derivative(DividesByRadius);
    hypot = OP.derivative(DividesByRadius).saves(Saves::Both);

    // Activations
    relu = RECTIFIER.floor(Floor::Zero).saves(Saves::Result);
    tanh = OP.activation(Activation::Tanh).bound(Bound::One).saves(Saves::Result);
    sigmoid = OP.activation(Activation::Sigmoid).bound(Bound::One).floor(Floor::Zero).saves(Saves::Result);
    hardsigmoid = OP.bound(Bound::One);
    gelu = RECTIFIER.rows(Dependence::Elementwise);
    silu | hardtanh = RECTIFIER;
    threshold_backward = OP.bound(Bound::Input);
    softplus = OP.rows(Dependence::Elementwise);
    leaky_relu = LINEAR.saves(Saves::Both);
    elu | celu = OP.saves(Saves::Both);
    log_sigmoid_forward = OP.scratch(&[1]);
    softmax = SHARES.activation(Activation::Softmax);
    safe_softmax = SHARES;
    log_softmax = SOFTMAX.activation(Activation::LogSoftmax).bound(Bound::Input).signs(Signs::Kept)
        .rows(Dependence::AlongDim).saves(Saves::Result);
    masked_softmax = SOFTMAX;
    gelu_backward | silu_backward | native_dropout_backward | embedding_dense_backward = LINEAR;
    tanh_backward | sigmoid_backward = OP.bound(Bound::Quadratic);
    softmax_backward_data = OP.bound(Bound::Quadratic).rows(Dependence::AlongDim);
    log_softmax_backward_data = OP.bound(Bound::LinearGivenLogs).rows(Dependence::AlongDim);

    // Reductions and scans
    sum = SUM.rows(Dependence::Reduced);
    mean = SUM.rows(Dependence::Reduced).fails(Hazard::Averages, SkipEmptyTerm);
    nansum = REDUCTION.drops_nan();
    nanmean = OP.fails(Hazard::AveragesNumbers, SkipEmptyTerm).drops_nan();
    var | var_mean = VARIANCE.rows(Dependence::Reduced);
    std = VARIANCE.rows(Dependence::Reduced).derivative(DividesByDeviation).saves(Saves::Both);
    std_mean = VARIANCE.derivative(DividesByDeviation).saves(Saves::Both);
    aminmax | nanmedian | segment_reduce = OP.saves(Saves::Both);
    prod = REDUCTION.derivative(DividesByFactors).saves(Saves::Both);
    amax | amin = CLAMP.rows(Dependence::Reduced).saves(Saves::Both);
    logsumexp = LOG_SUM.activation(Activation::LogSumExp).rows(Dependence::Reduced).saves(Saves::Both);
    linalg_vector_norm = REDUCTION.bound(Bound::Norm).floor(Floor::Zero).derivative(DividesByNorm).saves(Saves::Both);
    norm | dist | cdist_forward | pdist_forward | euclidean_dist = OP.derivative(DividesByNorm).saves(Saves::Both);
    cumsum = SUM.rows(Dependence::AlongDim);
    cumprod = OP.rows(Dependence::AlongDim).derivative(DividesByFactors).saves(Saves::Both);
    logcumsumexp = LOG_SUM.saves(Saves::Both);

    // Comparing and choosing
    eq | ne = OP.decides(Decision::Equality).saves(Saves::Nothing);
    gt | ge | lt | le | greater | greater_equal | less | less_equal = OP.decides(Decision::Order).saves(Saves::Nothing);
    isnan = OP.saves(Saves::Nothing);
    argmax | argmin = CHOICE.saves(Saves::Nothing);
    max | min = CHOICE.signs(Signs::Kept).rows(Dependence::Reduced).saves(Saves::Both);
    sort | topk = MOVE.decides(Decision::Choice);
    median = AVERAGE.decides(Decision::Choice).saves(Saves::Both);
    argsort | kthvalue | mode | bucketize | searchsorted = CHOICE;

    // Matrix products and solvers
    mm | bmm = MATMUL;
    addmm | baddbmm = MATMUL.signs(Signs::KeptForFirstInput).first(FirstArgument::ScaledByBeta);
    addbmm = ADD_TO_PRODUCT.product(Product::Matrix);
    addmv | addr = ADD_TO_PRODUCT;
    mv | dot = PRODUCT.bound(Bound::Linear);
    linear | matmul = PRODUCT.product(Product::Matrix);
    sparse_addmm | sparse_sampled_addmm = MATRIX.first(FirstArgument::ScaledByBeta);
    addmm_activation | grouped_mm | scaled_mm | scaled_mm_v2 | scaled_addmm | scaled_grouped_mm | scaled_grouped_mm_v2
        | weight_int4pack_mm | weight_int8pack_mm | hspmm | sspaddmm | sparse_sparse_matmul
        | sparse_mm_reduce_impl | sparse_mm_reduce_impl_backward | cslt_sparse_mm | sparse_semi_structured_mm
        | sparse_semi_structured_addmm = MATRIX;
    trilinear = MATRIX.product(Product::Layer);
    linalg_inv_ex | linalg_cholesky_ex = SOLVER.saves(Saves::Result);
    linalg_solve_ex | linalg_solve_triangular | triangular_solve | cholesky_solve | cholesky_inverse | linalg_slogdet
        | linalg_lu_solve = SOLVER.saves(Saves::Both);
    linalg_eigh | linalg_eig | linalg_svd = OP.derivative(DividesByEigengaps).saves(Saves::Both);
    linalg_det | linalg_lu_factor_ex | linalg_qr = FACTORISATION.saves(Saves::Both);
    linalg_lu = FACTORISATION.saves(Saves::Result);
    linalg_householder_product | linalg_lstsq | linalg_pinv | linalg_polar | ormqr = OP.saves(Saves::Both);
    linalg_check_errors = OP.special(Special::CheckSolver);

    // Fourier transforms and sampling
    fft_c2c | fft_c2r | fft_r2c = OP.fails_by_library();
    grid_sampler_2d | grid_sampler_3d | cudnn_grid_sampler | grid_sampler_2d_backward | grid_sampler_3d_backward
        | cudnn_grid_sampler_backward = OP.fails_by_library();

    // Convolution and pooling
    convolution = PRODUCT.product(Product::Convolution).bound(Bound::Linear).rows(Dependence::PerSample);
    convolution_backward = CONVOLUTION.bound(Bound::Linear);
    conv_tbc | conv_depthwise2d | conv_depthwise3d | convolution_overrideable | convolution_backward_overrideable
        | cudnn_convolution | cudnn_convolution_transpose | cudnn_convolution_relu | cudnn_convolution_add_relu
        | miopen_convolution | miopen_convolution_transpose | miopen_convolution_relu | miopen_convolution_add_relu
        | miopen_depthwise_convolution | mps_convolution | mps_convolution_backward | mps_convolution_transpose
        | mps_convolution_transpose_backward | slow_conv2d_forward | slow_conv2d_backward | slow_conv3d_forward
        | slow_conv_dilated2d | slow_conv_dilated3d | slow_conv_transpose2d | slow_conv_transpose3d = CONVOLUTION;
    max_pool2d_with_indices = OP.bound(Bound::Input).rows(Dependence::PerSample);
    avg_pool2d = LINEAR.rows(Dependence::PerSample);
    max_pool3d_with_indices | adaptive_avg_pool2d | upsample_nearest2d | upsample_bilinear2d = OP.rows(Dependence::PerSample);

    // Attention and recurrent layers
    scaled_dot_product_attention = ATTENTION;
    scaled_dot_product_flash_attention_for_cpu = FUSED_ATTENTION;
    scaled_dot_product_flash_attention | scaled_dot_product_efficient_attention | scaled_dot_product_cudnn_attention
        = FUSED_ATTENTION.hides_mask().marks(1);
    scaled_dot_product_flash_attention_backward | scaled_dot_product_flash_attention_for_cpu_backward
        | scaled_dot_product_efficient_attention_backward | scaled_dot_product_cudnn_attention_backward
        | scaled_dot_product_fused_attention_overrideable | scaled_dot_product_fused_attention_overrideable_backward
        | scaled_dot_product_attention_math | scaled_dot_product_attention_math_for_mps | triton_scaled_dot_attention
        | flash_attention_backward | efficient_attention_backward | cudnn_attention_backward
        | flash_attention_forward_no_dropout_inplace = ATTENTION_KERNEL;
    flash_attention_forward | efficient_attention_forward | cudnn_attention_forward = ATTENTION_KERNEL.marks(1);
    cudnn_attention_forward_no_dropout_inplace = OP.product(Product::Attention);
    fused_sdp_choice = OP.random(&["dropout_p"]);
    native_multi_head_attention | transformer_encoder_layer_fwd = SOFTMAX.product(Product::Layer);
    mkldnn_rnn_layer = RNN.scratch(&[3]).saves(Saves::Both);
    miopen_rnn = STACKED_RNN;
    cudnn_rnn = STACKED_RNN.hides_mask().generator("dropout_state");
    cudnn_rnn_backward = RNN.generator("dropout_state");
    // The weights move into its result unseen, and a keyframe takes them from there.
    cudnn_rnn_flatten_weight = OP.first(FirstArgument::ShapeOnly).results(Results::Unwritten);
    lstm_mps = RNN.random(&["dropout", "train"]);
    mkldnn_rnn_layer_backward | miopen_rnn_backward = RNN;
    cudnn_init_dropout_state = OP.random(&["dropout", "train"]).scratch(&[0]);
    thnn_fused_lstm_cell = OP.scratch(&[2]);
    thnn_fused_gru_cell = OP.scratch(&[1]);

    // Normalisation
    native_layer_norm | fused_rms_norm = NORM.rows(Dependence::AlongDim);
    native_group_norm = NORM.rows(Dependence::PerSample);
    native_batch_norm = NORM.rows(Dependence::PerChannel).updates(RUNNING);
    cudnn_batch_norm = NORM.rows(Dependence::PerChannel).updates(RUNNING).scratch(&[3]);
    batch_norm | batch_norm_impl_index | miopen_batch_norm | batch_norm_update_stats | batch_norm_gather_stats
        | batch_norm_gather_stats_with_counts = OP.updates(RUNNING);
    batch_norm_with_update | batch_norm_no_update = OP.scratch(&[3]);
    weight_norm_interface = OP.fails(Hazard::Normalises, InitialiseRows);

    // Losses
    mse_loss = MEAN_LOSS.rows(Dependence::Elementwise);
    l1_loss | smooth_l1_loss | huber_loss = MEAN_LOSS;
    binary_cross_entropy = MEAN_LOSS.accepts(&[within("self", 0.0, 1.0), within("target", 0.0, 1.0)]);
    binary_cross_entropy_with_logits = MEAN_LOSS.activation(Activation::SigmoidLoss);
    nll_loss_forward | nll_loss2d_forward = CLASS_LOSS.selects().indexing(CLASSES);
    cross_entropy_loss = CLASS_LOSS;
    multi_margin_loss = LOSS.indexing(CLASSES);
    kl_div = OP.fails(domain("target", 0.0, INF, &[]), GiveProbabilities);
    ctc_loss = LOSS.fails(Hazard::Aligns, DropLongTargets).scratch(&[1]);
    cudnn_ctc_loss | miopen_ctc_loss = LOSS.fails(Hazard::Aligns, DropLongTargets);
    soft_margin_loss | multilabel_margin_loss_forward = LOSS;
    nll_loss_backward = LOSS.bound(Bound::Quotient("total_weight"));
    mse_loss_backward | smooth_l1_loss_backward | huber_loss_backward | binary_cross_entropy_backward
        | nll_loss2d_backward | multi_margin_loss_backward | multilabel_margin_loss_backward | soft_margin_loss_backward
        | ctc_loss_backward = LOSS;

    // Optimizers and gradient scalers
    fused_adam | fused_adamw = NORM.lists(Lists::Fused);
    fused_sgd | fused_adagrad = OP.lists(Lists::Fused);
    amp_foreach_non_finite_check_and_unscale = OP.lists(Lists::Fused).special(Special::CheckGradients);
    amp_update_scale = OP.special(Special::UpdateScale);

    // Between ranks
    send = Traits::CUSTOM.collective(Collective::Send);
    receive = Traits::CUSTOM.collective(Collective::Receive);
    batch_of_messages = Traits::CUSTOM.collective(Collective::Batch);
    broadcast = Traits::CUSTOM.collective(Collective::Broadcast);
    gather_to_root = Traits::CUSTOM.collective(Collective::Gather);
    all_gather = Traits::CUSTOM.collective(Collective::AllGather);
    reduce_scatter = Traits::CUSTOM.collective(Collective::ReduceScatter);
    barrier = Traits::CUSTOM.collective(Collective::Barrier);
    wait = Traits::CUSTOM.results(Results::Views);
    copy_shards = MOVE;
    copy_shards_out = MOVE.custom();
    copy_shards_in = MOVE.results(Results::SliceAndWhole);
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_op_has_two_rows() {
        let mut seen = std::collections::BTreeSet::new();
        for (name, _) in super::rows() {
            assert!(seen.insert(name), "{name}");
        }
    }
}
