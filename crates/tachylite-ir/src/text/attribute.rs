//! The types that attributes have: how a value of each is printed and parsed, and the dims in it.

use std::fmt;
use std::sync::Arc;

use super::printer::joined;
use super::{Parser, Printer};
use crate::{
    Allowed, Constant, DType, Dim, Module, Padding, Reduction, Result, Scalar, Shape, SharedKernel,
    TensorType, Window,
};

/// A value that an operator's definition can give to a [`Visitor`](super::Visitor).
pub(crate) trait Attribute: Clone {
    fn print(&self, printer: &mut Printer<'_>) -> fmt::Result;
    fn parse(parser: &mut Parser<'_>) -> Result<Self>;
    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self;
}

/// Implements [`Attribute`] with one closure for each of its functions.
macro_rules! attribute {
    ($type:ty, print: $print:expr, parse: $parse:expr, map_dims: $map_dims:expr $(,)?) => {
        impl Attribute for $type {
            fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
                let print: fn(&Self, &mut Printer<'_>) -> fmt::Result = $print;
                print(self, printer)
            }

            fn parse(parser: &mut Parser<'_>) -> Result<Self> {
                let parse: fn(&mut Parser<'_>) -> Result<Self> = $parse;
                parse(parser)
            }

            fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
                let map_dims: fn(&Self, &dyn Fn(&Dim) -> Dim) -> Self = $map_dims;
                map_dims(self, map)
            }
        }
    };
}

fn display(value: &impl fmt::Display, printer: &mut Printer<'_>) -> fmt::Result {
    write!(printer, "{value}")
}

fn no_dims<T: Clone>(value: &T, _: &dyn Fn(&Dim) -> Dim) -> T {
    value.clone()
}

attribute!(usize, print: display, parse: |text| text.integer(), map_dims: no_dims);
attribute!(i64, print: display, parse: |text| text.integer(), map_dims: no_dims);
attribute!(DType, print: display, parse: |text| text.dtype(), map_dims: no_dims);
attribute!(Dim, print: display, parse: |text| text.dim(), map_dims: |dim, map| map(dim));
attribute!(Shape, print: display, parse: |text| text.shape(), map_dims: Shape::map_dims);
attribute!(
    TensorType,
    print: display,
    parse: |text| text.tensor_type(),
    map_dims: TensorType::map_dims,
);
attribute!(
    Scalar,
    print: |scalar, out| display(&out.scalar(*scalar), out),
    parse: |text| text.scalar(DType::F32),
    map_dims: no_dims,
);
attribute!(
    Constant,
    print: |constant, out| out.constant(constant),
    parse: |text| text.constant(),
    map_dims: no_dims,
);
attribute!(
    Arc<str>,
    print: |string, out| write!(out, "{string:?}"),
    parse: |text| text.string().map(Arc::from),
    map_dims: no_dims,
);
attribute!(
    Arc<Module>,
    print: |module, out| display(&out.reference(module), out),
    parse: |text| text.reference(),
    // `Op::map_dims` goes into nested modules by itself.
    map_dims: no_dims,
);
attribute!(
    SharedKernel,
    print: |kernel, out| write!(out, "{:?}", kernel.name()),
    parse: |text| Err(text.error(text.mark(), "a host kernel cannot be read back")),
    map_dims: no_dims,
);
attribute!(
    Reduction,
    print: |reduction, out| display(&reduction.name(), out),
    parse: |text| text.choice(&Reduction::ALL.map(|reduction| (reduction.name(), reduction))),
    map_dims: no_dims,
);
attribute!(
    Padding,
    print: |ends, out| write!(out, "{}:{}", ends.before, ends.after),
    parse: |text| text.dim_pair().map(|(before, after)| Padding { before, after }),
    map_dims: |ends, map| Padding { before: map(&ends.before), after: map(&ends.after) },
);

/// For an optional attribute whose default is `None`, which is never printed.
impl<T: Attribute> Attribute for Option<T> {
    fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
        self.iter().try_for_each(|value| value.print(printer))
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        T::parse(parser).map(Some)
    }

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        self.as_ref().map(|value| value.map_dims(map))
    }
}

impl<T: Attribute> Attribute for Vec<T> {
    fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
        write!(printer, "[")?;
        for (position, item) in self.iter().enumerate() {
            write!(printer, "{}", if position == 0 { "" } else { ", " })?;
            item.print(printer)?;
        }
        write!(printer, "]")
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        parser.list(T::parse)
    }

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        self.iter().map(|item| item.map_dims(map)).collect()
    }
}

impl Attribute for Allowed {
    fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => write!(printer, "range={}:{}", range.start(), range.end()),
            Self::NonZero => write!(printer, "non_zero"),
        }
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        if parser.eat("non_zero") {
            return Ok(Self::NonZero);
        }
        let (low, high) = parser.key("range")?.dim_pair()?;
        Ok(Self::Range(low..=high))
    }

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        match self {
            Self::Range(range) => Self::Range(map(range.start())..=map(range.end())),
            Self::NonZero => Self::NonZero,
        }
    }
}

/// A list for each field: `size=[3, 3]`, then those of `stride`, `dilation` and `padding` that differ
/// from [`Window::UNIT`]'s.
impl Attribute for Vec<Window> {
    fn print(&self, printer: &mut Printer<'_>) -> fmt::Result {
        let sizes = joined(self.iter().map(|window| window.size));
        write!(printer, "size=[{sizes}]")?;
        print_field(printer, "stride", self, |window| &window.stride)?;
        print_field(printer, "dilation", self, |window| &window.dilation)?;
        print_field(printer, "padding", self, |window| &window.padding)
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let sizes = Vec::<usize>::parse(parser.key("size")?)?;
        let sized = |size| Window {
            size,
            ..Window::UNIT
        };
        let mut windows: Self = sizes.into_iter().map(sized).collect();
        parse_field(parser, "stride", &mut windows, |each| &mut each.stride)?;
        parse_field(parser, "dilation", &mut windows, |each| &mut each.dilation)?;
        parse_field(parser, "padding", &mut windows, |each| &mut each.padding)?;
        Ok(windows)
    }

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mapped = |window: &Window| Window {
            padding: window.padding.map_dims(map),
            ..*window
        };
        self.iter().map(mapped).collect()
    }
}

fn print_field<T: Attribute + PartialEq>(
    printer: &mut Printer<'_>,
    key: &str,
    windows: &[Window],
    field: fn(&Window) -> &T,
) -> fmt::Result {
    let items: Vec<T> = windows.iter().map(field).cloned().collect();
    if items.iter().all(|item| item == field(&Window::UNIT)) {
        return Ok(());
    }
    write!(printer, " {key}=")?;
    items.print(printer)
}

fn parse_field<T: Attribute>(
    parser: &mut Parser<'_>,
    key: &str,
    windows: &mut [Window],
    field: fn(&mut Window) -> &mut T,
) -> Result<()> {
    let mark = parser.mark();
    let Some(items) = parser.optional(key, Vec::<T>::parse)? else {
        return Ok(());
    };
    if items.len() != windows.len() {
        return Err(parser.error(mark, format!("{key} must have {} items", windows.len())));
    }
    (windows.iter_mut().zip(items)).for_each(|(window, item)| *field(window) = item);
    Ok(())
}
