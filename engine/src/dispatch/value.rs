//! What ops take and give.

use crate::error::error;
use crate::{DType, Result, Tensor};
use gradtape_kernels::{Builder, Class, Expr, Layout};

/// An argument or a result.
#[derive(Clone, Debug)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Only PyTorch's traces have these.
    Complex(f64, f64),
    Text(String),
    DType(DType),
    Tensor(Tensor),
    /// A tensor whose values a derivative has no need of.
    Unsaved(Box<Layout>),
    List(Vec<Value>),
}

impl Value {
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Value::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn into_tensor(self) -> Result<Tensor> {
        Results::from_value(self)
    }

    pub(crate) fn as_number(&self) -> Option<f64> {
        match *self {
            Value::Bool(flag) => Some(flag.into()),
            Value::Int(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            _ => None,
        }
    }

    /// Whether it is or holds a complex number, tensor or dtype.
    pub(crate) fn is_complex(&self) -> bool {
        match self {
            Value::Complex(..) => true,
            Value::DType(dtype) => dtype.is_complex(),
            Value::Tensor(tensor) => tensor.dtype().is_complex(),
            Value::Unsaved(layout) => layout.dtype.is_complex(),
            Value::List(items) => items.iter().any(Value::is_complex),
            _ => false,
        }
    }

    /// A sparse tensor of a trace is a list: its layout's name, its shape, whether it is coalesced, and its parts.
    pub(crate) fn sparse_layout(&self) -> Option<&str> {
        if let [Value::Text(layout), _, _, _] = self.items() { Some(layout) } else { None }
    }

    /// A list's items, or else the value alone.
    pub fn items(&self) -> &[Value] {
        if let Value::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub(crate) fn items_mut(&mut self) -> &mut [Value] {
        if let Value::List(items) = self { items } else { std::slice::from_mut(self) }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> + Clone {
        self.items().iter().filter_map(Value::as_tensor)
    }

    /// A number as a constant of a program. Anything else is 0.
    pub(crate) fn constant<'b>(&self, builder: &'b Builder, class: Class) -> Expr<'b> {
        match *self {
            Value::Int(number) => builder.int(number, class),
            _ => builder.float(self.as_number().unwrap_or(0.0), class),
        }
    }

    /// Whether both are the same plain value.
    pub(crate) fn is_same(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::None, Value::None) => true,
            (Value::Text(a), Value::Text(b)) => a == b,
            (Value::Bool(a), Value::Bool(b)) => a == b,
            (Value::Int(a), Value::Int(b)) => a == b,
            (Value::Float(a), Value::Float(b)) => a.to_bits() == b.to_bits(),
            _ => false,
        }
    }
}

macro_rules! conversions {
    ($($type:ty: |$from:pat_param| $value:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($from: $type) -> Value {
                $value
            }
        }
    )*};
}

conversions! {
    (): |()| Value::None;
    bool: |flag| Value::Bool(flag);
    i32: |number| Value::Int(number.into());
    i64: |number| Value::Int(number);
    f32: |number| Value::Float(number.into());
    f64: |number| Value::Float(number);
    &str: |text| Value::Text(text.to_owned());
    DType: |dtype| Value::DType(dtype);
    Tensor: |tensor| Value::Tensor(tensor);
    &Tensor: |tensor| Value::Tensor(tensor.clone());
    &Value: |value| value.clone();
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::None, T::into)
    }
}

impl<T: Into<Value> + Clone> From<&[T]> for Value {
    fn from(items: &[T]) -> Value {
        Value::List(items.iter().cloned().map(T::into).collect())
    }
}

impl<T: Into<Value>, const N: usize> From<[T; N]> for Value {
    fn from(items: [T; N]) -> Value {
        Value::List(items.map(T::into).into())
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Value {
        Value::List(items.into_iter().map(T::into).collect())
    }
}

/// What a call of an op can give.
pub(crate) trait Results: Sized {
    fn from_value(value: Value) -> Result<Self>;
}

impl Results for Value {
    fn from_value(value: Value) -> Result<Value> {
        Ok(value)
    }
}

impl Results for () {
    fn from_value(_: Value) -> Result<()> {
        Ok(())
    }
}

impl Results for Tensor {
    fn from_value(value: Value) -> Result<Tensor> {
        if let Value::Tensor(tensor) = value { Ok(tensor) } else { Err(error!("the op gave no tensor")) }
    }
}

impl Results for Vec<Tensor> {
    fn from_value(value: Value) -> Result<Vec<Tensor>> {
        Ok(value.tensors().cloned().collect())
    }
}

impl<const N: usize> Results for [Tensor; N] {
    fn from_value(value: Value) -> Result<[Tensor; N]> {
        Vec::from_value(value)?.try_into().map_err(|_| error!("the op did not give {N} tensors"))
    }
}

mod sealed {
    pub trait Sealed: Into<super::Value> {}
}

/// A tensor or a number, as the other side of an op such as [`Tensor::add`]. Only the engine implements it.
pub trait Operand: sealed::Sealed {}

/// A float, an integer or a `bool`, which PyTorch calls a `Scalar`. Only the engine implements it.
pub trait Number: Operand + Copy {}

macro_rules! operands {
    ($($other:ty),*; $($number:ty),*) => {
        $(
            impl sealed::Sealed for $other {}
            impl Operand for $other {}
        )*
        $(
            operands!($number;);
            impl Number for $number {}
        )*
    };
}

operands!(Tensor, &Tensor, &Value; bool, i32, i64, f32, f64);
