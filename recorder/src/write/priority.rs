/// Least first. Among equals, the oldest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    #[default]
    Routine,
    /// The first step, a spike, or a non-finite value that has come before.
    Notable,
    /// A step that the user asked for, or one that may yet turn out to explain a failure.
    Wanted,
    /// What routine ops count as while they are among the latest.
    Recent,
    /// The values of an earlier attempt's failures.
    EarlierFailure,
    Failure,
    /// Never dropped.
    FirstFailure,
}
