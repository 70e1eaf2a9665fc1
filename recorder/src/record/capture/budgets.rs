/// Below this, copying a long-lived tensor is cheaper than the risk of losing it.
pub const SMALL_BYTES: u64 = 1 << 20;
/// Draws up to this size are copied. Among them are the indices that tell which rows a batch had.
pub const DRAW_BYTES: u64 = 256 << 10;
/// Optimizers keep about two values beside each parameter.
pub const STATE_FOR_A_PARAMETER: u64 = 3;

/// Limits on what keyframes may cost, in bytes. The size of the trace sets others.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// Memory for one window's copies.
    pub copies: u64,
    /// A model up to this size is copied before each update, so that a failure in the optimizer replays in full.
    pub undo: u64,
    /// Memory for the operands of one in-place op that looks likely to go wrong.
    pub guard: u64,
    /// The first step's keyframe.
    pub first_step: u64,
    /// All keyframes of steps that repeat something already kept. The last of them may run over.
    pub repeats: u64,
    /// All keyframes that only shorten the way to a late step. The last of them may run over.
    pub periodic: u64,
    /// All the batches and generator states that let a replay run on.
    pub batches: u64,
    /// The large random draws of one keyframe.
    pub draws: u64,
}

impl Default for Budgets {
    fn default() -> Budgets {
        Budgets {
            copies: 128 << 20,
            undo: 8 << 20,
            guard: 1 << 30,
            first_step: 2 << 30,
            repeats: 512 << 20,
            periodic: 2 << 30,
            batches: 512 << 20,
            draws: 1 << 30,
        }
    }
}
