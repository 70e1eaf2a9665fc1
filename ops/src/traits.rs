//! One row of the table.

use crate::columns::*;
use crate::{Derivative, Hazard, Remedy};
use serde::Serialize;

/// Declares the columns, each with its default and a setter of the same name. A flag's setter takes no argument.
macro_rules! columns {
    (
        flags { $($(#[$flag_doc:meta])* $flag:ident,)* }
        optional { $($(#[$optional_doc:meta])* $optional:ident: $inner:ty,)* }
        others { $($(#[$doc:meta])* $column:ident: $type:ty = $default:expr,)* }
    ) => {
        /// What is true of an op wherever it runs. The defaults claim nothing beyond what its schema says.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
        pub struct Traits {
            $($(#[$flag_doc])* pub $flag: bool,)*
            $($(#[$optional_doc])* pub $optional: Option<$inner>,)*
            $($(#[$doc])* pub $column: $type,)*
        }

        impl Traits {
            /// A built-in op of which nothing more is known.
            pub const UNKNOWN: Traits = Traits { $($flag: false,)* $($optional: None,)* $($column: $default,)* };

            $(pub(crate) const fn $flag(self) -> Traits {
                Traits { $flag: true, ..self }
            })*

            $(pub(crate) const fn $optional(self, $optional: $inner) -> Traits {
                Traits { $optional: Some($optional), ..self }
            })*

            $(pub(crate) const fn $column(self, $column: $type) -> Traits {
                Traits { $column, ..self }
            })*
        }
    };
}

columns! {
    flags {
        /// It is not one of the framework's core ops, so a replay cannot count on having it.
        custom,
        /// This form of the op leaves its result in its first argument.
        in_place,
        /// It is pointwise, though its schema does not say so.
        pointwise,
        /// It copies or fills, and computes nothing. A cast counts, though it can overflow.
        moves,
        /// It picks some of its input's elements.
        selects,
        /// Its result is its input again, perhaps in another dtype or on another device.
        copies,
        /// A loss has no use for an infinity, however deliberate it was.
        is_loss,
        /// A NaN in its input does not reach its result.
        drops_nan,
        /// What it leaves of a non-finite value, or beside a bad status, depends on the library behind it.
        fails_by_library,
        /// Programs use it with a small constant to keep a value from 0.
        takes_epsilon,
        /// Optimizers make their state with it.
        makes_state,
        /// Its dropout mask never leaves the kernel.
        hides_mask,
    }
    optional {
        special: Special,
        /// The parameters that must all be set, and not to 0 or false, for it to draw from a generator.
        random: &'static [&'static str],
        /// Where it gives integers or flags, those look sound whatever it was given.
        decides: Decision,
        activation: Activation,
        hazard: Hazard,
        /// What helps when the hazard strikes.
        remedy: Remedy,
        /// How its derivative is undefined where the op itself is fine.
        derivative: Derivative,
        bound: Bound,
        floor: Floor,
        /// It sums products, which a GPU may round to TF32.
        product: Product,
        rows: Dependence,
        indexing: Indexing,
        collective: Collective,
        /// The result in which infinities mark padding and empty rows, for its derivative alone.
        marks: usize,
        /// The parameter that holds its own generator's state, which it advances though its schema does not say so.
        generator: &'static str,
    }
    others {
        first: FirstArgument = FirstArgument::Read,
        /// Parameters that it updates while training, though its schema does not say so.
        updates: &'static [&'static str] = &[],
        accepts: &'static [Accepts] = &[],
        results: Results = Results::Computed,
        /// Workspaces and reserves, by their place among the results.
        scratch: &'static [usize] = &[],
        lists: Lists = Lists::Whole,
        signs: Signs = Signs::MayFlip,
        saves: Saves = Saves::Inputs,
        syntax: Syntax = Syntax::Method,
    }
}

impl Traits {
    /// An op of a library or of the user's. Whatever its name, it may do anything.
    pub const CUSTOM: Traits = Traits::UNKNOWN.custom();

    pub(crate) const fn fails(self, hazard: Hazard, remedy: Remedy) -> Traits {
        self.hazard(hazard).remedy(remedy)
    }

    #[inline]
    pub fn is(&self, special: Special) -> bool {
        self.special == Some(special)
    }

    /// Whether it treats the tensors of its lists one by one.
    pub fn is_per_tensor(&self) -> bool {
        self.lists != Lists::Whole
    }

    /// Whether one call of a random op uses its generator. `is_on` says that a parameter is given, and is neither 0
    /// nor false.
    pub fn draws(&self, is_on: impl Fn(&str) -> bool) -> bool {
        self.random.unwrap_or_default().iter().all(|parameter| is_on(parameter))
    }
}
