//! What the functions take: handles, text, numbers, arrays, and places for results.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::slice;

use ort_sys::*;

use super::{Give, Returned};
use crate::custom::context::Task;
use crate::status::{Result, require, status};

/// A Rust value that is read from a parameter of type `C`.
pub trait Argument<C>: Sized {
    /// `C` itself, or the integer for an enum, since a caller may pass any number.
    type Bits;

    /// # Safety
    ///
    /// The caller's contract must hold for as long as the value is used.
    unsafe fn read(bits: Self::Bits) -> Result<Self>;
}

pub trait Pointer: Copy {
    type Target;

    fn get(self) -> Option<NonNull<Self::Target>>;

    fn is_null(self) -> bool {
        self.get().is_none()
    }

    fn non_null(self) -> Result<NonNull<Self::Target>> {
        self.get().ok_or_else(|| {
            let name = std::any::type_name::<Self::Target>()
                .rsplit([':', ' '])
                .next();
            let name = name.unwrap_or_default();
            status!(ORT_INVALID_ARGUMENT, "a pointer to {name} is null")
        })
    }
}

impl<T> Pointer for *mut T {
    type Target = T;

    fn get(self) -> Option<NonNull<T>> {
        NonNull::new(self)
    }
}

impl<T> Pointer for *const T {
    type Target = T;

    fn get(self) -> Option<NonNull<T>> {
        NonNull::new(self.cast_mut())
    }
}

/// A Rust type that C knows as a pointer to the opaque type `C`.
///
/// # Safety
///
/// Every pointer to a `C` that C holds must point to this type.
pub unsafe trait Handle<C> {}

/// Declares which opaque types a Rust type stands behind. No opaque type is named twice.
macro_rules! handles {
    ($rust:ty: $($opaque:ty),+) => {
        // SAFETY: only this library makes such pointers, and only from this type.
        $(unsafe impl $crate::abi::Handle<$opaque> for $rust {})+
    };
}

pub(crate) use handles;

impl<P: Pointer, T: Handle<P::Target>> Argument<P> for &T {
    type Bits = P;

    unsafe fn read(pointer: P) -> Result<Self> {
        // SAFETY: the handle is alive, and is a `T`.
        Ok(unsafe { pointer.non_null()?.cast().as_ref() })
    }
}

impl<C, T: Handle<C>> Argument<*mut C> for &mut T {
    type Bits = *mut C;

    unsafe fn read(pointer: *mut C) -> Result<Self> {
        // SAFETY: as above. A handle that is being changed is not shared between threads.
        Ok(unsafe { pointer.non_null()?.cast().as_mut() })
    }
}

/// A parameter that may be null.
impl<P: Pointer, T: Argument<P, Bits = P>> Argument<P> for Option<T> {
    type Bits = P;

    unsafe fn read(pointer: P) -> Result<Self> {
        // SAFETY: the caller's contract.
        (!pointer.is_null())
            .then(|| unsafe { T::read(pointer) })
            .transpose()
    }
}

/// A handle that the caller gives up.
pub struct Owned<T>(pub Box<T>);

impl<C, T: Handle<C>> Argument<*mut C> for Owned<T> {
    type Bits = *mut C;

    unsafe fn read(pointer: *mut C) -> Result<Self> {
        // SAFETY: only handles that were given away as boxes may be released, and only once.
        Ok(Self(unsafe {
            Box::from_raw(pointer.non_null()?.cast().as_ptr())
        }))
    }
}

pub fn release<T>(handle: Option<Owned<T>>) -> Result {
    drop(handle.map(|handle| handle.0));
    Ok(())
}

impl Argument<*const c_char> for &CStr {
    type Bits = *const c_char;

    unsafe fn read(pointer: *const c_char) -> Result<Self> {
        require!(!pointer.is_null(), "a string is null");
        // SAFETY: the caller's contract.
        Ok(unsafe { CStr::from_ptr(pointer) })
    }
}

impl Argument<*const c_char> for &str {
    type Bits = *const c_char;

    unsafe fn read(pointer: *const c_char) -> Result<Self> {
        // SAFETY: the caller's contract.
        let text = unsafe { <&CStr>::read(pointer) }?;
        (text.to_str()).map_err(|_| status!(ORT_INVALID_ARGUMENT, "{text:?} is not UTF-8"))
    }
}

impl Argument<*const os_char> for PathBuf {
    type Bits = *const os_char;

    #[cfg(unix)]
    unsafe fn read(pointer: *const os_char) -> Result<Self> {
        use std::os::unix::ffi::OsStrExt;
        // SAFETY: the caller's contract.
        let text = unsafe { <&CStr>::read(pointer) }?;
        Ok(std::ffi::OsStr::from_bytes(text.to_bytes()).into())
    }

    #[cfg(windows)]
    unsafe fn read(pointer: *const os_char) -> Result<Self> {
        use std::os::windows::ffi::OsStringExt;
        require!(!pointer.is_null(), "a path is null");
        // SAFETY: a path is a wide string that ends in a zero.
        let text = unsafe { slice::from_raw_parts(pointer, libc::wcslen(pointer)) };
        Ok(std::ffi::OsString::from_wide(text).into())
    }
}

macro_rules! by_value {
    ($($rust:ty: $($c:ty),+;)+) => {$($(
        impl Argument<$c> for $rust {
            type Bits = Self;

            unsafe fn read(bits: Self) -> Result<Self> {
                Ok(bits)
            }
        }
    )+)+};
}

by_value! {
    bool: bool;
    u32: u32;
    i64: i64;
    usize: usize;
    *mut c_void: *mut c_void;
    Option<OrtLoggingFunction>: OrtLoggingFunction;
    Option<Task>: Task;
    RunAsyncCallbackFn: RunAsyncCallbackFn;
    c_int: c_int, ExecutionMode, GraphOptimizationLevel, ONNXTensorElementDataType, ONNXType,
        OrtAllocatorType, OrtDeviceMemoryType, OrtErrorCode, OrtExecutionProviderDevicePolicy,
        OrtLoggingLevel, OrtMemType, OrtMemoryInfoDeviceType;
}

/// Where a result goes.
pub struct Out<'call, C>(NonNull<C>, PhantomData<&'call mut C>);

impl<C> Argument<*mut C> for Out<'_, C> {
    type Bits = *mut C;

    unsafe fn read(pointer: *mut C) -> Result<Self> {
        let pointer = NonNull::new(pointer);
        let pointer =
            pointer.ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "a result's place is null"))?;
        Ok(Self(pointer, PhantomData))
    }
}

impl<C: Returned> Out<'_, C> {
    pub fn set(&self, value: impl Give<C>) {
        // SAFETY: the place is valid, and `Bits` has the layout of `C`.
        unsafe { self.0.cast().write(value.give()) }
    }
}

impl Out<'_, usize> {
    /// What the caller put there, for a size that goes both ways.
    pub fn get(&self) -> usize {
        // SAFETY: the caller's contract.
        unsafe { self.0.read() }
    }
}

/// An array whose length is another parameter. The lengths and positions that its methods take must
/// be within that. It may be null if it is empty.
pub struct Array<'call, P>(P, PhantomData<&'call ()>);

impl<P: Pointer> Argument<P> for Array<'_, P> {
    type Bits = P;

    unsafe fn read(pointer: P) -> Result<Self> {
        Ok(Self(pointer, PhantomData))
    }
}

impl<'call, P: Pointer> Array<'call, P> {
    fn start(&self, length: usize) -> Result<NonNull<P::Target>> {
        match length {
            0 => Ok(NonNull::dangling()),
            _ => self.0.non_null(),
        }
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn address(&self) -> P {
        self.0
    }

    pub fn items(&self, length: usize) -> Result<&'call [P::Target]> {
        // SAFETY: the caller's contract.
        Ok(unsafe { slice::from_raw_parts(self.start(length)?.as_ptr(), length) })
    }

    /// An element, read as an argument.
    pub fn get<T: Argument<P::Target, Bits = P::Target>>(&self, position: usize) -> Result<T> {
        // SAFETY: the caller's contract, which covers what the elements point to.
        unsafe { T::read(self.0.non_null()?.add(position).read()) }
    }

    pub fn read<T: Argument<P::Target, Bits = P::Target>>(&self, length: usize) -> Result<Vec<T>> {
        (0..length).map(|position| self.get(position)).collect()
    }
}

impl<'call, P: Pointer<Target = c_void>> Array<'call, P> {
    pub fn bytes(&self, length: usize) -> Result<&'call [u8]> {
        // SAFETY: the caller's contract.
        Ok(unsafe { slice::from_raw_parts(self.start(length)?.as_ptr().cast(), length) })
    }
}

impl<'call, C> Array<'call, *mut C> {
    pub fn set(&self, position: usize, item: impl Give<C>) -> Result
    where
        C: Returned,
    {
        // SAFETY: the caller's contract, and `Bits` has the layout of `C`.
        unsafe { self.0.non_null()?.add(position).cast().write(item.give()) }
        Ok(())
    }

    /// Writes as many items as there are, or as there is room for.
    pub fn fill<T: Give<C>>(&self, length: usize, items: impl IntoIterator<Item = T>) -> Result
    where
        C: Returned,
    {
        (0..length)
            .zip(items)
            .try_for_each(|(position, item)| self.set(position, item))
    }

    /// The same memory as an array of bytes.
    pub fn of_bytes(&self) -> Array<'call, *mut u8> {
        Array(self.0.cast(), PhantomData)
    }
}
