//! Builds a random program step by step, finding or making an operand for each step.

use fastrand::Rng;
use tachylite_ir::{
    DType, Dim, Module, Op, Origin, Reduction, Scalar, ScalarOp, Shape, Sizes, Slice, Symbol,
    TensorType, ValueId,
};

use crate::accuracy::Accuracy;
use crate::small_numbers;

pub const SYMBOLS: usize = 2;
pub const LARGEST_SYMBOL: i64 = 9;

/// Keeps the reference evaluator quick.
const MAX_ELEMENTS: i64 = 40_000;

/// Adds a few instructions and gives their result, or gives up.
pub type Step = fn(&mut Builder) -> Option<ValueId>;

pub struct Builder {
    pub random: Rng,
    module: Module,
    accuracies: Vec<Accuracy>,
    /// The values that later steps and the outputs may use, oldest first.
    pool: Vec<ValueId>,
    /// The symbols that a parameter has brought in.
    symbols: Vec<Dim>,
    float: DType,
}

/// The least that a dim can be.
pub fn least(dim: &Dim) -> i64 {
    dim.evaluate(&Sizes(vec![1; SYMBOLS])).unwrap_or(0)
}

/// The most that a dim can be.
pub fn most(dim: &Dim) -> i64 {
    (dim.evaluate(&Sizes(vec![LARGEST_SYMBOL; SYMBOLS]))).unwrap_or(0)
}

impl Builder {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let symbols = (0..random.u32(0..=SYMBOLS as u32)).map(|number| Symbol(number).into());
        let mut builder = Self {
            symbols: symbols.collect(),
            float: match random.u32(0..20) {
                0..3 => DType::F16,
                3 => DType::F64,
                _ => DType::F32,
            },
            random,
            module: Module::new("main"),
            accuracies: Vec::new(),
            pool: Vec::new(),
        };
        // The first input brings in every symbol. It is drawn again if it is too large.
        while builder.module.is_empty() {
            let mut shape = builder.symbols.clone();
            for _ in 0..builder.random.usize(1..3) {
                shape.push(builder.constant_size().into());
            }
            builder.random.shuffle(&mut shape);
            builder.parameter(builder.float, Shape(shape));
        }
        builder
    }

    /// The module, and the tolerance of each value. What nothing uses is an output, as are a few
    /// values that something does.
    pub fn finish(mut self) -> (Module, Vec<Option<f64>>) {
        let mut is_used = vec![false; self.module.len()];
        let mut outputs = Vec::new();
        for (value, instruction) in self.module.iter().rev() {
            let wanted = match is_used[value.index()] {
                true => self.random.f64() < 0.04,
                false => true,
            };
            if wanted && self.pool.contains(&value) {
                outputs.push(value);
                is_used[value.index()] = true;
            }
            for input in &instruction.inputs {
                is_used[input.index()] |= is_used[value.index()];
            }
        }
        if self.chance(0.05) {
            outputs.push(outputs[0]);
        }
        (self.module.set_outputs(&outputs)).expect("the pool holds tensors");
        let mut tolerances = vec![None; self.module.len()];
        for &value in &self.pool {
            tolerances[value.index()] = self.accuracy(value).tolerance();
        }
        (self.module, tolerances)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    /// Mostly small, and sometimes past a vector's or a tile's width.
    pub fn constant_size(&mut self) -> usize {
        self.choose(&[1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 32, 40])
    }

    pub fn size(&mut self) -> Dim {
        match !self.symbols.is_empty() && self.chance(0.3) {
            true => self.choose(&self.symbols.clone()),
            false => self.constant_size().into(),
        }
    }

    pub fn axis_of(&mut self, value: ValueId) -> Option<usize> {
        let rank = self.rank(value);
        (rank > 0).then(|| self.random.usize(..rank))
    }

    pub fn shape(&self, value: ValueId) -> Shape {
        self.module.ty(value).shape.clone()
    }

    pub fn rank(&self, value: ValueId) -> usize {
        self.module.ty(value).rank()
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.module.ty(value).dtype
    }

    pub fn accuracy(&self, value: ValueId) -> Accuracy {
        self.accuracies[value.index()]
    }

    /// Adds an instruction, unless it is ill typed or too large.
    pub fn add(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Option<ValueId> {
        let op = op.into();
        let ty = self.module.result_type(&op, inputs).ok()?;
        let ty = ty.tensors().first()?;
        if most(&ty.shape.count()) > MAX_ELEMENTS || ty.shape.iter().any(|dim| least(dim) < 0) {
            return None;
        }
        let known: Vec<_> = inputs.iter().map(|&input| self.accuracy(input)).collect();
        let accuracy = match &op {
            Op::Parameter { .. } | Op::Literal(_) | Op::GetTupleElem { .. } => Accuracy::UNKNOWN,
            _ => Accuracy::of_result(&op, &known, most(&self.terms(&op, inputs)) as f64, ty.dtype),
        };
        let origin = Origin {
            operator: op.name().into(),
            name: format!("n{}", self.module.len()).into(),
        };
        let value = self.module.add_from(Some(origin), op, inputs).ok()?;
        self.accuracies.push(accuracy);
        Some(self.vouch(value, accuracy))
    }

    /// How many elements an operator combines, or the most that it counts to.
    fn terms(&self, op: &Op, inputs: &[ValueId]) -> Dim {
        let shape = |position: usize| self.shape(inputs[position]);
        match op {
            Op::Iota { length: dim, .. } | Op::DimValue(dim) => dim.clone(),
            Op::Reduce { axes, .. } => axes.iter().map(|&axis| shape(0)[axis].clone()).product(),
            Op::WindowReduce { windows, .. } => windows.iter().map(|window| window.size).product(),
            Op::Conv(_) => shape(1)[1..].iter().product(),
            Op::Scatter { .. } => shape(1).count(),
            Op::MatMul { .. } | Op::Scan { .. } | Op::TopK { .. } => {
                shape(0).last().cloned().unwrap_or(Dim::ONE)
            }
            _ => Dim::ONE,
        }
    }

    /// States what a step knows of its result, and offers that to later steps if it is accurate.
    pub fn vouch(&mut self, value: ValueId, accuracy: Accuracy) -> ValueId {
        self.accuracies[value.index()] = accuracy;
        self.pool.retain(|&known| known != value);
        if accuracy.tolerance().is_some() {
            self.pool.push(value);
        }
        value
    }

    /// As [`Self::vouch`], for a value that is fit only for the step that made it.
    pub fn vouch_privately(&mut self, value: ValueId, accuracy: Accuracy) {
        self.accuracies[value.index()] = accuracy;
        self.pool.retain(|&known| known != value);
    }

    /// A value that suits, most often the latest.
    pub fn pick(&mut self, suits: impl Fn(&TensorType, Accuracy) -> bool) -> Option<ValueId> {
        let mut suitable = self.pool.clone();
        suitable.retain(|&value| suits(self.module.ty(value), self.accuracy(value)));
        let latest = *suitable.last()?;
        Some(match self.chance(0.7) {
            true => latest,
            false => self.choose(&suitable),
        })
    }

    pub fn any(&mut self) -> Option<ValueId> {
        self.pick(|_, _| true)
    }

    /// Floats with at least one element and a rank in the range. They are made if there are none.
    pub fn floats(&mut self, ranks: std::ops::RangeInclusive<usize>) -> Option<ValueId> {
        let found = self.pick(|ty, accuracy| {
            ty.dtype.is_float()
                && ranks.contains(&ty.rank())
                && least(&ty.shape.count()) > 0
                && accuracy.size < 40.0
        });
        found.or_else(|| {
            let shape = (0..*ranks.start()).map(|_| self.size()).collect();
            self.parameter(self.float, shape)
        })
    }

    /// A new input. It repeats along axes whose size no input could bring in.
    pub fn parameter(&mut self, dtype: DType, shape: Shape) -> Option<ValueId> {
        let is_plain = |dim: &Dim| dim.as_constant().is_some() || dim.as_symbol().is_some();
        let own = shape
            .iter()
            .map(|dim| if is_plain(dim) { dim.clone() } else { Dim::ONE });
        let parameter = Op::Parameter {
            name: format!("x{}", self.module.parameters().len()).into(),
            ty: TensorType::new(dtype, own),
        };
        let parameter = self.add(parameter, &[])?;
        self.vouch(parameter, Accuracy::of_input(dtype));
        self.broadcast(parameter, &shape)
    }

    /// New weights. They repeat along symbolic axes.
    pub fn weights(&mut self, dtype: DType, shape: &Shape) -> Option<ValueId> {
        let own = shape
            .iter()
            .map(|dim| dim.as_constant().unwrap_or(1) as usize);
        let own: Vec<_> = own.collect();
        if own.iter().product::<usize>() > MAX_ELEMENTS as usize {
            return None;
        }
        let tensor = small_numbers(&mut self.random, dtype, &own);
        let literal = self.add(Op::Literal(tensor.into()), &[])?;
        self.vouch_privately(literal, Accuracy::of_input(dtype));
        self.hidden(|builder| builder.broadcast(literal, shape))
    }

    /// Weights or an input.
    pub fn fresh(&mut self, dtype: DType, shape: Shape) -> Option<ValueId> {
        match self.chance(0.5) {
            true => self.weights(dtype, &shape),
            false => self.parameter(dtype, shape),
        }
    }

    /// One number throughout, typed like another value.
    pub fn number(&mut self, number: f64, like: ValueId) -> Option<ValueId> {
        let (dtype, shape) = (self.dtype(like), self.shape(like));
        let literal = self.add(Op::Literal(Scalar::from_f64(dtype, number).into()), &[])?;
        self.vouch_privately(literal, Accuracy::of_number(number, dtype));
        self.hidden(|builder| {
            let ones = builder.reshape(literal, vec![Dim::ONE; shape.len()])?;
            builder.broadcast(ones, &shape)
        })
    }

    /// Weights along one axis of a value, repeated along the others.
    pub fn along(&mut self, axis: usize, like: ValueId) -> Option<ValueId> {
        let shape = self.shape(like);
        let own = Shape(vec![Dim::ONE; shape.len()]).with(axis, &shape[axis]);
        let weights = self.weights(self.dtype(like), &own)?;
        self.hidden(|builder| builder.broadcast(weights, &shape))
    }

    /// Another value of the same shape: an earlier one, or a new one that may repeat.
    pub fn partner(&mut self, dtype: DType, like: ValueId) -> Option<ValueId> {
        let shape = self.shape(like);
        let mut earlier = self.pool.clone();
        earlier.retain(|&value| {
            let ty = self.module.ty(value);
            let fits = |(own, wanted): (&Dim, &Dim)| own == wanted || *own == 1;
            (ty.dtype, ty.rank()) == (dtype, shape.len()) && ty.shape.iter().zip(&*shape).all(fits)
        });
        let source = if !earlier.is_empty() && self.chance(0.6) {
            self.choose(&earlier)
        } else {
            let mut own = |dim: &Dim| {
                if self.chance(0.3) {
                    Dim::ONE
                } else {
                    dim.clone()
                }
            };
            let own = shape.iter().map(&mut own).collect();
            self.fresh(dtype, own)?
        };
        self.broadcast(source, &shape)
    }

    /// Builds something whose values are too dull for later steps to start from.
    fn hidden(&mut self, build: impl FnOnce(&mut Self) -> Option<ValueId>) -> Option<ValueId> {
        let offered = self.pool.len();
        let value = build(self);
        self.pool.truncate(offered);
        value
    }

    pub fn with_number(&mut self, op: ScalarOp, value: ValueId, number: f64) -> Option<ValueId> {
        let number = self.number(number, value)?;
        self.either_way(op, value, number)
    }

    /// Applies an operator, with its operands swapped half the time if that makes no difference.
    pub fn either_way(&mut self, op: ScalarOp, left: ValueId, right: ValueId) -> Option<ValueId> {
        match op.is_commutative() && self.chance(0.5) {
            true => self.add(op, &[right, left]),
            false => self.add(op, &[left, right]),
        }
    }

    pub fn reshape(&mut self, value: ValueId, shape: impl Into<Vec<Dim>>) -> Option<ValueId> {
        self.add(Op::Reshape(Shape(shape.into())), &[value])
    }

    pub fn transpose(&mut self, value: ValueId, permutation: &[usize]) -> Option<ValueId> {
        self.add(Op::Transpose(permutation.to_vec()), &[value])
    }

    pub fn broadcast(&mut self, value: ValueId, shape: &Shape) -> Option<ValueId> {
        match self.shape(value) == *shape {
            true => Some(value),
            false => self.add(Op::Broadcast(shape.clone()), &[value]),
        }
    }

    pub fn narrow(
        &mut self,
        value: ValueId,
        axis: usize,
        start: impl Into<Dim>,
        length: impl Into<Dim>,
    ) -> Option<ValueId> {
        let slice = Slice {
            axis,
            start: start.into(),
            length: length.into(),
            step: 1,
        };
        self.add(Op::Slice(slice), &[value])
    }

    pub fn matmul(&mut self, left: ValueId, right: ValueId) -> Option<ValueId> {
        let accumulator = self.dtype(left).accumulator();
        self.add(Op::MatMul { accumulator }, &[left, right])
    }

    /// The reduction along one axis, which stays with size 1.
    pub fn per_row(&mut self, reduction: Reduction, x: ValueId, axis: usize) -> Option<ValueId> {
        let axes = vec![axis];
        let reduced = self.add(Op::Reduce { reduction, axes }, &[x])?;
        self.reshape(reduced, self.shape(x).with(axis, 1).0)
    }

    /// Applies an operator to a value and another that is broadcast to its shape.
    pub fn spread(&mut self, op: ScalarOp, x: ValueId, other: ValueId) -> Option<ValueId> {
        let other = self.broadcast(other, &self.shape(x))?;
        self.either_way(op, x, other)
    }
}
