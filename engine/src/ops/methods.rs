//! Methods of [`Tensor`](crate::Tensor) that only call an op.

/// Defines methods that pass the tensor, their arguments, and any further values straight to an op.
macro_rules! methods {
    (@result) => { $crate::Tensor };
    (@result $result:ty) => { $result };
    ($(
        $(#[$doc:meta])*
        fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $op:expr $(, $more:expr)*;
    )*) => {
        impl $crate::Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self $(, $argument: $type)*) -> $crate::Result<methods!(@result $($result)?)> {
                $crate::dispatch::call!($op, self $(, $argument)* $(, $more)*)
            }
        )*}
    };
}

pub(super) use methods;
