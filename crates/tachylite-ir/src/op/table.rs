//! The macro that turns the table of operators into the enum `Op`, and into one `match` for each
//! field of a [`Definition`](super::Definition).

use std::any::Any;
use std::slice;
use std::sync::Arc;

use crate::Module;

/// A variant's fields as its definition takes them: `()`, the one field, or a tuple.
macro_rules! attributes {
    ($field:ident) => { $field };
    ($($field:ident)*) => { &($($field.clone()),*) };
}

/// A row is `Variant`, `Variant(name: Type)` or `Variant { name: Type, .. }`, then
/// `= family::DEFINITION`.
macro_rules! operators {
    ($(
        $variant:ident $(($only:ident: $only_type:ty))? $({ $($field:ident: $type:ty),+ })?
            = $family:ident::$definition:ident,
    )*) => {
        /// What an instruction does.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "a definition describes its variant's fields")]
        pub enum Op {$(
            #[doc = concat!("See [`", stringify!($family), "::", stringify!($definition), "`].")]
            $variant $(($only_type))? $({ $($field: $type),+ })?,
        )*}

        #[allow(unused_parens, reason = "one field makes no tuple")]
        impl Op {
            /// Each definition's name, and the parser of what follows that name.
            pub(crate) const PARSERS: &[(&str, text::ParseOp)] = &[$((
                $family::$definition.name,
                |parser, inputs| {
                    let ($($only)? $($($field),+)?) = $family::$definition.parse(parser, inputs)?;
                    Ok(Self::$variant $(($only))? $({ $($field),+ })?)
                },
            )),*];

            /// The part that the operator plays in lowering.
            pub fn kind(&self) -> OpKind {
                match self { $(Self::$variant { .. } => $family::$definition.kind,)* }
            }

            /// Which elements of its inputs each element of the result depends on.
            pub fn access(&self) -> Access {
                match self { $(Self::$variant { .. } => $family::$definition.access,)* }
            }

            /// When constant folding may evaluate the operator.
            pub fn folding(&self) -> Folding {
                match self { $(Self::$variant { .. } => $family::$definition.folding,)* }
            }

            /// What the operator computes in when an `f32` model is converted to 16 bits.
            pub fn half_precision(&self) -> HalfPrecision {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let attributes = attributes!($($only)? $($($field)+)?);
                        ($family::$definition.half_precision)(attributes)
                    }
                )*}
            }

            /// The arithmetic operations that give so many elements from inputs of these types.
            pub fn flops(&self, inputs: &[&TensorType], elements: &Dim) -> Dim {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let attributes = attributes!($($only)? $($($field)+)?);
                        ($family::$definition.flops)(attributes, inputs, elements)
                    }
                )*}
            }

            /// The modules nested in the operator.
            pub fn modules(&self) -> Vec<&Arc<Module>> {
                let mut nested = Vec::new();
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $(nested.extend(table::modules_in($only));)?
                        $($(nested.extend(table::modules_in($field));)+)?
                    }
                )*}
                nested
            }

            /// The modules nested in the operator, to be replaced.
            pub fn modules_mut(&mut self) -> Vec<&mut Arc<Module>> {
                let mut nested = Vec::new();
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $(nested.extend(table::modules_in_mut($only));)?
                        $($(nested.extend(table::modules_in_mut($field));)+)?
                    }
                )*}
                nested
            }

            fn defined_name(&self) -> &'static str {
                match self { $(Self::$variant { .. } => $family::$definition.name,)* }
            }

            fn infer_unchecked(&self, inputs: &[&TensorType]) -> Result<Type> {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let attributes = attributes!($($only)? $($($field)+)?);
                        ($family::$definition.infer)(attributes, inputs)
                    }
                )*}
            }

            fn map_own_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let attributes = attributes!($($only)? $($($field)+)?);
                        let ($($only)? $($($field),+)?) =
                            $family::$definition.map_dims(attributes, map);
                        Self::$variant $(($only))? $({ $($field),+ })?
                    }
                )*}
            }

            /// Prints what follows the operator's name.
            pub(crate) fn print<'text>(
                &self,
                printer: &mut text::Printer<'text>,
                inputs: &[text::Input],
                print_inputs: text::PrintInputs<'_, 'text>,
            ) -> std::fmt::Result {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let attributes = attributes!($($only)? $($($field)+)?);
                        $family::$definition.print(attributes, printer, inputs, print_inputs)
                    }
                )*}
            }
        }
    };
}

/// The modules in a field of an operator: none, unless it is a module or a list of them.
pub(super) fn modules_in(field: &impl Any) -> &[Arc<Module>] {
    let field: &dyn Any = field;
    match field.downcast_ref::<Vec<_>>() {
        Some(modules) => modules,
        None => field.downcast_ref().map_or(&[], slice::from_ref),
    }
}

pub(super) fn modules_in_mut(field: &mut impl Any) -> &mut [Arc<Module>] {
    let field: &mut dyn Any = field;
    match field.is::<Vec<Arc<Module>>>() {
        true => field.downcast_mut().map_or(&mut [], Vec::<_>::as_mut_slice),
        false => field.downcast_mut().map_or(&mut [], slice::from_mut),
    }
}
