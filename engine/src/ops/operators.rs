//! `+`, `-`, `*` and `/`. They give a `Result`, since shapes may not fit and memory may run out.

use crate::{Operand, Result, Tensor};
use std::ops;

macro_rules! operators {
    ($($trait:ident $method:ident),* for $tensor:ty) => {$(
        impl<T: Operand> ops::$trait<T> for $tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, other: T) -> Result<Tensor> {
                Tensor::$method(&self, other)
            }
        }
    )*

        impl ops::Neg for $tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn neg(self) -> Result<Tensor> {
                Tensor::neg(&self)
            }
        }
    };
}

operators!(Add add, Sub sub, Mul mul, Div div for Tensor);
operators!(Add add, Sub sub, Mul mul, Div div for &Tensor);
