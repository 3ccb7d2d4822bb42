//! Following sizes through floats.
//!
//! Exporters write `ceil(height / 7)` and `floor(width * 0.5)` with casts around them. Where float
//! arithmetic cannot round, it is done over fractions of dims, which saves the model a stage.

use tachylite_ir::{DType, Dim, Op, ScalarOp};

use crate::symbolic::is_small;
use crate::{Dependence, Tracer, Value};

/// Numerators and denominators stay below this. Then `f32` holds them, and no quotient rounds to
/// or past a whole number.
const LARGEST: i64 = 1 << 23;

/// Those that a constant may have.
const DENOMINATORS: [f64; 7] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0];

/// The most instructions that are followed.
const MAX_STEPS: usize = 48;

#[derive(Clone)]
struct Ratio {
    numerator: Dim,
    /// Positive.
    denominator: Dim,
}

impl Ratio {
    fn whole(numerator: Dim) -> Self {
        Self {
            numerator,
            denominator: Dim::ONE,
        }
    }

    fn of(number: f64) -> Option<Self> {
        let parts = DENOMINATORS
            .into_iter()
            .find(|parts| (number * parts).fract() == 0.0)?;
        Some(Self {
            numerator: ((number * parts) as i64).into(),
            denominator: (parts as i64).into(),
        })
    }

    /// Whether the float is this very fraction.
    fn is_exact(&self) -> bool {
        self.denominator
            .as_constant()
            .is_some_and(|parts| parts.count_ones() == 1)
    }

    fn floor(&self) -> Dim {
        self.numerator.div_floor(&self.denominator)
    }

    fn ceil(&self) -> Dim {
        self.numerator.div_ceil(&self.denominator)
    }
}

impl<'a> Tracer<'a> {
    fn over_ratios(&'a self, op: ScalarOp, operands: &[&Ratio]) -> Option<Ratio> {
        let (numerator, denominator) = match (op, operands) {
            (ScalarOp::Cast(_), [x]) => return Some(Ratio::clone(x)),
            (ScalarOp::Floor, [x]) => (x.floor(), Dim::ONE),
            (ScalarOp::Ceil, [x]) => (x.ceil(), Dim::ONE),
            (ScalarOp::Neg, [x]) => (-&x.numerator, x.denominator.clone()),
            (_, [x, y]) if x.is_exact() && y.is_exact() => {
                let (left, right) = (&x.numerator * &y.denominator, &y.numerator * &x.denominator);
                let common = &x.denominator * &y.denominator;
                match op {
                    ScalarOp::Add => (left + right, common),
                    ScalarOp::Sub => (left - right, common),
                    ScalarOp::Mul => (&x.numerator * &y.numerator, common),
                    ScalarOp::Div if self.less(0, &right) => (left, right),
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(Ratio {
            numerator,
            denominator,
        })
    }
}

impl Value<'_> {
    fn ratios(self, steps_left: &mut usize) -> Option<Vec<Ratio>> {
        let tracer = self.tracer;
        *steps_left = steps_left.checked_sub(1).filter(|_| is_small(&self.ty()))?;
        let (op, inputs) = self.definition()?;
        let mut of_each = |inputs: &[Self]| -> Option<Vec<_>> {
            inputs
                .iter()
                .map(|input| input.ratios(steps_left))
                .collect()
        };
        let ratios: Vec<_> = match (self.dependence(), &op) {
            (Dependence::Constants, _) => self
                .to_floats()
                .ok()?
                .into_iter()
                .map(Ratio::of)
                .collect::<Option<_>>()?,
            (Dependence::Sizes, _) => self.to_dims().ok()?.into_iter().map(Ratio::whole).collect(),
            _ if !matches!(self.dtype(), DType::F32 | DType::F64) => return None,
            (_, Op::Elementwise(op)) => {
                let operands = of_each(&inputs)?;
                let element = |position: usize| {
                    tracer.over_ratios(
                        *op,
                        &Vec::from_iter(operands.iter().map(|operand| &operand[position])),
                    )
                };
                (0..operands[0].len()).map(element).collect::<Option<_>>()?
            }
            (_, op) if op.is_view() || matches!(op, Op::Concat { .. }) => {
                let ids = Vec::from_iter(inputs.iter().map(|input| input.id));
                tracer.moved(op, &ids, of_each(&inputs)?).ok()??
            }
            _ => return None,
        };
        let fits = |dim: &Dim| tracer.less(dim, LARGEST) && tracer.less(-LARGEST, dim);
        ratios
            .iter()
            .all(|ratio| fits(&ratio.numerator) && fits(&ratio.denominator))
            .then_some(ratios)
    }

    /// These floats cast to a type of sizes, if they follow from sizes.
    pub fn truncated_sizes(self, dtype: DType) -> Option<Self> {
        let is_candidate = self.dtype().is_float()
            && self.dependence() == Dependence::Data
            && matches!(dtype, DType::I32 | DType::I64);
        let ratios = is_candidate.then(|| self.ratios(&mut { MAX_STEPS }))??;
        let truncated = |ratio: &Ratio| {
            if self.tracer.less(&ratio.numerator, 0) {
                ratio.ceil()
            } else {
                ratio.floor()
            }
        };
        Some(
            self.tracer
                .vector(dtype, &Vec::from_iter(ratios.iter().map(truncated)))
                .reshape(&self.shape()),
        )
    }
}
