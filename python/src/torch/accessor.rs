//! Built-in methods and attributes, called by their C functions. An op needs dozens, and looking each up and packing its
//! arguments would cost more than most of them do.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;
use std::ffi::{CStr, c_char, c_void};

/// A method is given null after its object, and a getter its closure.
type Function = unsafe extern "C" fn(*mut ffi::PyObject, *mut c_void) -> *mut ffi::PyObject;

/// An attribute of a type's instances, or a method of theirs that takes no arguments.
pub(super) struct Accessor {
    owner: Py<PyType>,
    /// Does the same by the usual way, for a release in which the type's tables have no such function.
    usual: Py<PyAny>,
    direct: Option<(Function, usize)>,
}

/// The entry with this name in one of a type's tables.
///
/// # Safety
///
/// `slot` must hold null, or an array of `Entry` that ends in one with a null name.
unsafe fn find<'t, Entry>(
    owner: &'t Bound<'_, PyType>,
    slot: i32,
    name: &str,
    name_of: fn(&Entry) -> *const c_char,
) -> Option<&'t Entry> {
    // SAFETY: the caller vouches for the array, which lives as long as its type. Its names are C strings.
    unsafe {
        let table = ffi::PyType_GetSlot(owner.as_type_ptr(), slot).cast::<Entry>();
        let entries = (0..).map_while(|at| table.wrapping_add(at).as_ref().filter(|it| !name_of(it).is_null()));
        entries.into_iter().find(|entry| CStr::from_ptr(name_of(entry)).to_bytes() == name.as_bytes())
    }
}

impl Accessor {
    pub fn method(owner: &Bound<'_, PyType>, name: &str) -> PyResult<Accessor> {
        // SAFETY: that is what this slot holds.
        let found = unsafe { find(owner, ffi::Py_tp_methods, name, |it: &ffi::PyMethodDef| it.ml_name) };
        let direct = found.filter(|method| method.ml_flags == ffi::METH_NOARGS).map(|method| {
            // SAFETY: with these flags it is a `PyCFunction`, which differs only in what its second pointer points at.
            (unsafe { std::mem::transmute::<ffi::PyCFunction, Function>(method.ml_meth.PyCFunction) }, 0)
        });
        Ok(Accessor { owner: owner.clone().unbind(), usual: owner.getattr(name)?.unbind(), direct })
    }

    pub fn attribute(owner: &Bound<'_, PyType>, name: &str) -> PyResult<Accessor> {
        // SAFETY: that is what this slot holds.
        let found = unsafe { find(owner, ffi::Py_tp_getset, name, |it: &ffi::PyGetSetDef| it.name) };
        let direct = found.and_then(|attribute| Some((attribute.get?, attribute.closure as usize)));
        Ok(Accessor { owner: owner.clone().unbind(), usual: owner.getattr(name)?.getattr("__get__")?.unbind(), direct })
    }

    #[inline]
    pub fn of<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the thread is attached, and the function is called only for an instance of its type, as Python would
        // call it. It returns a new reference, or null with an error set.
        unsafe {
            match self.direct {
                Some((function, extra))
                    if ffi::PyObject_TypeCheck(object.as_ptr(), self.owner.as_ptr().cast()) != 0 =>
                {
                    Bound::from_owned_ptr_or_err(object.py(), function(object.as_ptr(), extra as *mut c_void))
                }
                _ => self.usual.bind(object.py()).call1((object,)),
            }
        }
    }
}
