//! Trampolines: the `extern` function that C calls is derived from the type of a safe Rust function.
//!
//! Such a function returns a [`Result`], and takes the header's parameters in order, each as some
//! [`Argument`]. If it takes one fewer, C's last parameter receives its value. Otherwise its value
//! is what C returns. A null pointer, an error and a panic all become a status.
//!
//! The compiler checks each function against its signature in `ort-sys`. What it cannot check is
//! the **caller's contract**, on which every `unsafe` block here rests: a pointer that is not null
//! is valid for what the header says, until the call returns.

mod arguments;
mod results;

use std::any::Any;
use std::mem::{self, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ort_sys::OrtStatusPtr;

use self::arguments::Pointer;
pub(crate) use self::arguments::handles;
pub use self::arguments::{Argument, Array, Handle, Out, release};
pub use self::results::{Give, Returned, c_string, give_text};
use crate::status::{Result, Status, status};

/// A function that can stand in a slot of type `Slot`. `Shape` only tells the implementations apart.
pub trait Function<Slot, Shape> {
    const ENTRY: Slot;
}

/// The type of a slot whose entry can fail without reading its arguments.
pub trait Unread<R> {
    fn calling<F: Fn() -> Status + Copy>() -> Self;
}

/// The type of a slot whose entry can check its first argument, a handle, and do nothing more.
pub trait Inert<R> {
    const ENTRY: Self;
}

/// The table entry for a function, or for a closure that captures nothing.
pub fn entry<F: Function<Slot, Shape>, Slot, Shape>(_function: F) -> Slot {
    F::ENTRY
}

/// An entry that fails with the closure's status. If C expects no status, it returns null or zero.
pub fn failing<F: Fn() -> Status + Copy, Slot: Unread<R>, R>(_status: F) -> Slot {
    Slot::calling::<F>()
}

/// An entry that accepts a setting, which has no effect.
pub fn inert<Slot: Inert<R>, R>() -> Slot {
    Slot::ENTRY
}

/// C passes an entry no context, so its function is made again from the type.
fn conjure<F: Copy>() -> F {
    const { assert!(size_of::<F>() == 0) };
    // SAFETY: the entry was made from an `F`, which may be copied and has no bytes.
    unsafe { mem::zeroed() }
}

/// Runs the body of an entry, and turns its outcome into what C returns.
fn guarded<C: Returned, T: Give<C>>(body: impl FnOnce() -> Result<T>) -> C::Bits {
    catching(body).map_or_else(C::failure, T::give)
}

/// Turns a panic into a status.
pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    status!(
        ORT_RUNTIME_EXCEPTION,
        "a fault in Tachylite: {}",
        text.unwrap_or("a panic")
    )
}

macro_rules! functions {
    ($($name:ident: $Rust:ident from $C:ident)*) => {
        /// The function's value is what C returns.
        impl<F, T, R, $($Rust, $C),*> Function<unsafe extern "system" fn($($C),*) -> R, fn($($Rust),*) -> T> for F
        where
            F: Fn($($Rust),*) -> Result<T> + Copy,
            T: Give<R>,
            R: Returned,
            $($Rust: Argument<$C>,)*
        {
            const ENTRY: unsafe extern "system" fn($($C),*) -> R = {
                unsafe extern "system" fn call<F, T, R, $($Rust, $C),*>($($name: $Rust::Bits),*) -> R::Bits
                where
                    F: Fn($($Rust),*) -> Result<T> + Copy,
                    T: Give<R>,
                    R: Returned,
                    $($Rust: Argument<$C>,)*
                {
                    // SAFETY: the caller's contract.
                    guarded::<R, T>(|| conjure::<F>()($(unsafe { $Rust::read($name) }?),*))
                }
                // SAFETY: each `Bits` is passed as the type that it stands for.
                unsafe { mem::transmute(call::<F, T, R, $($Rust, $C),*> as *const ()) }
            };
        }

        /// The function's value goes to C's last parameter.
        impl<F, T, R, $($Rust, $C),*> Function<unsafe extern "system" fn($($C,)* *mut R) -> OrtStatusPtr, (fn($($Rust),*), T)> for F
        where
            F: Fn($($Rust),*) -> Result<T> + Copy,
            T: Give<R>,
            R: Returned,
            $($Rust: Argument<$C>,)*
        {
            const ENTRY: unsafe extern "system" fn($($C,)* *mut R) -> OrtStatusPtr = {
                unsafe extern "system" fn call<F, T, R, $($Rust, $C),*>($($name: $Rust::Bits,)* out: *mut R) -> OrtStatusPtr
                where
                    F: Fn($($Rust),*) -> Result<T> + Copy,
                    T: Give<R>,
                    R: Returned,
                    $($Rust: Argument<$C>,)*
                {
                    guarded::<OrtStatusPtr, ()>(|| {
                        // SAFETY: the caller's contract.
                        let (out, $($name),*) = unsafe { (Out::<R>::read(out)?, $($Rust::read($name)?),*) };
                        conjure::<F>()($($name),*).map(|value| out.set(value))
                    })
                }
                // SAFETY: each `Bits` is passed as the type that it stands for.
                unsafe { mem::transmute(call::<F, T, R, $($Rust, $C),*> as *const ()) }
            };
        }

        impl<R: Returned, $($C),*> Unread<R> for unsafe extern "system" fn($($C),*) -> R {
            fn calling<F: Fn() -> Status + Copy>() -> Self {
                extern "system" fn call<F: Fn() -> Status + Copy, R: Returned, $($C),*>($(_: MaybeUninit<$C>),*) -> R::Bits {
                    R::failure(conjure::<F>()())
                }
                // SAFETY: `MaybeUninit` and `Bits` are passed as the types that they stand for.
                unsafe { mem::transmute(call::<F, R, $($C),*> as *const ()) }
            }
        }

        impl<First, R: Returned, $($C),*> Inert<R> for unsafe extern "system" fn(First, $($C),*) -> R
        where
            First: Pointer,
            (): Give<R>,
        {
            const ENTRY: Self = {
                extern "system" fn call<First: Pointer, R: Returned, $($C),*>(first: First, $(_: MaybeUninit<$C>),*) -> R::Bits
                where
                    (): Give<R>,
                {
                    guarded::<R, ()>(|| first.non_null().map(drop))
                }
                // SAFETY: `MaybeUninit` and `Bits` are passed as the types that they stand for.
                unsafe { mem::transmute(call::<First, R, $($C),*> as *const ()) }
            };
        }
    };
}

/// Applies `functions!` to a list of parameters, and to each shorter one.
macro_rules! for_each_arity {
    () => { functions!(); };
    ($name:ident: $Rust:ident from $C:ident $($rest:tt)*) => {
        for_each_arity!($($rest)*);
        functions!($name: $Rust from $C $($rest)*);
    };
}

for_each_arity! {
    a: A from Ca  b: B from Cb  c: C from Cc  d: D from Cd  e: E from Ce  g: G from Cg
    h: H from Ch  i: I from Ci  j: J from Cj  k: K from Ck  l: L from Cl  m: M from Cm
}
