//! Dims and types. They print through their own `Display`.

use super::Parser;
use crate::{DType, Dim, Result, Shape, Symbol, TensorType, Type};

impl Parser<'_> {
    pub(super) fn dim(&mut self) -> Result<Dim> {
        let (mark, mut terms) = (self.mark(), vec![self.term()?]);
        while self.sees("-") || self.eat("+") {
            terms.push(self.term()?);
        }
        let sum: Dim = terms.into_iter().sum();
        sum.check_length()
            .map_err(|error| self.locate(mark, error))?;
        Ok(sum)
    }

    /// A product, with its sign.
    fn term(&mut self) -> Result<Dim> {
        let mark = self.mark();
        let sign = if self.eat("-") { -1 } else { 1 };
        let mut product = match self.run(|c| c.is_ascii_digit()) {
            "" => self.factor()? * sign,
            // With its sign, because the lowest `i64` has no positive twin.
            _ => {
                self.rewind(mark);
                self.integer::<i64>()?.into()
            }
        };
        while self.eat("*") {
            product = product * self.factor()?;
        }
        (product.check_length()).map_err(|error| self.locate(mark, error))?;
        Ok(product)
    }

    fn factor(&mut self) -> Result<Dim> {
        type Function = fn(&Dim, Dim) -> Dim;
        const FUNCTIONS: [(&str, Function); 3] = [
            ("div", Dim::div_floor),
            ("min", Dim::minimum),
            ("max", Dim::maximum),
        ];
        if let Some((_, function)) = FUNCTIONS.iter().find(|(name, _)| self.eat(name)) {
            self.expect("(")?;
            let left = self.nested(Self::dim)?;
            self.expect(",")?;
            let right = self.nested(Self::dim)?;
            self.expect(")")?;
            return Ok(function(&left, right));
        }
        self.word("a dim", |word| match word.strip_prefix('s') {
            Some(number) => number.parse().ok().map(|number| Symbol(number).into()),
            None => word.parse().ok().map(Dim::constant),
        })
    }

    /// Reads `dim:dim`.
    pub(super) fn dim_pair(&mut self) -> Result<(Dim, Dim)> {
        let first = self.dim()?;
        self.expect(":")?;
        Ok((first, self.dim()?))
    }

    pub(super) fn shape(&mut self) -> Result<Shape> {
        self.list(Self::dim).map(Shape)
    }

    pub(super) fn dtype(&mut self) -> Result<DType> {
        self.word("an element type", |word| {
            word.parse()
                .ok()
                .filter(|dtype: &DType| !dtype.is_storage())
        })
    }

    pub(super) fn tensor_type(&mut self) -> Result<TensorType> {
        let (dtype, shape) = (self.dtype()?, self.shape()?);
        Ok(TensorType { dtype, shape })
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        match self.sees("(") {
            true => (self.enclosed(["(", ")"], Self::tensor_type)).map(Type::Tuple),
            false => self.tensor_type().map(Type::Tensor),
        }
    }
}
