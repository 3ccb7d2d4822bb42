//! Recurrent layers: a composite whose decomposition is a loop.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind};
use super::infer::{tensor, typed};
use crate::{DType, Dim, Result, Scalar, Shape, TensorType, Type, bail};

/// What a step does. Below, `h` is the hidden state, and a gate's letter stands for its drive plus `h`
/// times its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// `h = tanh(i)`.
    Tanh,
    /// `h = max(i, 0)`.
    Relu,
    /// `h = (1 − σ(z)) tanh(n) + σ(z) h`, from the gates `z, r, n`. The weights of `n` meet `σ(r) h`.
    Gru,
    /// The same, but `σ(r)` scales the product of `h` and those weights, with its bias.
    GruResetAfter,
    /// `c = σ(f) c + σ(i) tanh(g)` and `h = σ(o) tanh(c)`, from the gates `i, o, f, g`.
    Lstm,
    /// The same with `1 − σ(i)` in place of `σ(f)`.
    CoupledLstm,
}

impl Cell {
    /// The number of gates.
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru | Self::GruResetAfter => 3,
            Self::Lstm | Self::CoupledLstm => 4,
        }
    }

    /// Whether there is a cell state, `c`, beside the hidden one.
    pub fn is_lstm(self) -> bool {
        matches!(self, Self::Lstm | Self::CoupledLstm)
    }

    /// The number of states.
    pub fn states(self) -> usize {
        1 + usize::from(self.is_lstm())
    }
}

/// The order in which a layer takes its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the first to the last.
    Forward,
    /// From the last to the first.
    Reverse,
    /// Both, each with its own weights and states.
    Bidirectional,
}

impl Direction {
    /// For each pass over the sequence, whether it starts at the end.
    pub fn reversals(self) -> &'static [bool] {
        match self {
            Self::Forward => &[false],
            Self::Reverse => &[true],
            Self::Bidirectional => &[false, true],
        }
    }
}

/// The attributes of [`RECURRENT`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrent {
    /// What a step does.
    pub cell: Cell,
    /// The order of the steps.
    pub direction: Direction,
    /// An `f32` that bounds the magnitude of each gate before its activation.
    pub clip: Option<Scalar>,
    /// Whether the result starts with the hidden state of every step.
    pub gives_sequence: bool,
    /// Whether there is a [bias](RecurrentInputs::bias).
    pub has_bias: bool,
    /// Whether there are [peepholes](RecurrentInputs::peepholes).
    pub has_peepholes: bool,
    /// Whether there are [lengths](RecurrentInputs::lengths).
    pub has_lengths: bool,
    /// Whether the weights are bytes, with a [quantisation](RecurrentInputs::quantization).
    pub is_quantized: bool,
}

/// The inputs of [`RECURRENT`] in order, or anything that there is one of for each. There are `T` steps,
/// `D` directions, `B` rows, `G` gates and `H` units.
#[derive(Clone, Debug)]
pub struct RecurrentInputs<T> {
    /// `[D, B, H]`: the hidden state before the first step.
    pub hidden: T,
    /// `[D * G * H, H]`. Each row meets the hidden state, for one unit of one gate.
    pub weights: T,
    /// `[T, B, G * H]` for each direction: what the layer's input adds to the gates.
    pub drives: Vec<T>,
    /// `[D, B, H]`: an LSTM's cell state before the first step.
    pub memory: Option<T>,
    /// `[D, G * H]`, which [`Cell::GruResetAfter`] adds to the products with the weights.
    pub bias: Option<T>,
    /// `[D, 3 * H]`: the factors with which an LSTM adds the old cell state to `i` and `f`, and the new one
    /// to `o`.
    pub peepholes: Option<T>,
    /// `i64[B]`. From its length on, a row gives zeros and keeps its states.
    pub lengths: Option<T>,
    /// The scales and the zero points of an `f32` LSTM's weights, each `[D, G * H]`. A direction's hidden
    /// state is then rounded to 256 levels, over the range of its elements and 0, before it meets them.
    pub quantization: Option<[T; 2]>,
}

impl<T> RecurrentInputs<T> {
    /// The inputs as an instruction lists them.
    pub fn into_vec(self) -> Vec<T> {
        let optional = [self.memory, self.bias, self.peepholes, self.lengths];
        let mut inputs = vec![self.hidden, self.weights];
        inputs.extend(self.drives);
        inputs.extend(optional.into_iter().flatten());
        inputs.extend(self.quantization.into_iter().flatten());
        inputs
    }
}

impl Recurrent {
    /// The number of directions.
    pub fn directions(&self) -> usize {
        self.direction.reversals().len()
    }

    /// Names the inputs, if there are as many as the attributes say.
    pub fn inputs<T>(&self, inputs: impl IntoIterator<Item = T>) -> Result<RecurrentInputs<T>> {
        let mut drives = Vec::from_iter(inputs);
        let given = drives.len();
        let mut last = |is_given: bool| drives.pop_if(|_| is_given);
        let (zero_points, scales) = (last(self.is_quantized), last(self.is_quantized));
        let (lengths, peepholes) = (last(self.has_lengths), last(self.has_peepholes));
        let (bias, memory) = (last(self.has_bias), last(self.cell.is_lstm()));
        require!(
            drives.len() == 2 + self.directions(),
            "the attributes do not fit {given} inputs"
        );
        Ok(RecurrentInputs {
            hidden: drives.remove(0),
            weights: drives.remove(0),
            drives,
            memory,
            bias,
            peepholes,
            lengths,
            quantization: scales.zip(zero_points).map(<[T; 2]>::from),
        })
    }
}

/// All the steps of an RNN, a GRU or an LSTM, after the matmul of its input.
///
/// It takes [`RecurrentInputs`], and gives a stack of `[D, B, H]`s: the hidden state at each time if it
/// gives the sequence, then the last hidden state, and then an LSTM's last cell state.
pub const RECURRENT: Definition<Recurrent> = Definition {
    name: "recurrent",
    attributes: |visit| {
        let cells = [
            ("tanh", Cell::Tanh),
            ("relu", Cell::Relu),
            ("gru", Cell::Gru),
            ("gru_reset_after", Cell::GruResetAfter),
            ("lstm", Cell::Lstm),
            ("coupled_lstm", Cell::CoupledLstm),
        ];
        let directions = [
            ("forward", Direction::Forward),
            ("reverse", Direction::Reverse),
            ("bidirectional", Direction::Bidirectional),
        ];
        Ok(Recurrent {
            cell: visit.choice(&cells, |layer| &layer.cell)?,
            direction: visit.choice(&directions, |layer| &layer.direction)?,
            clip: visit.optional("clip", None, |layer| &layer.clip)?,
            gives_sequence: visit.flag("sequence", |layer| &layer.gives_sequence)?,
            has_bias: visit.flag("bias", |layer| &layer.has_bias)?,
            has_peepholes: visit.flag("peepholes", |layer| &layer.has_peepholes)?,
            has_lengths: visit.flag("lengths", |layer| &layer.has_lengths)?,
            is_quantized: visit.flag("quantized", |layer| &layer.is_quantized)?,
        })
    },
    infer,
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::Never,
    // A state would gather the rounding of every step.
    half_precision: |_| HalfPrecision::Never,
    flops: |_, inputs, _| {
        inputs[2].shape[..2].iter().product::<Dim>() * inputs[1].shape.count() * 2
    },
};

fn infer(layer: &Recurrent, inputs: &[&TensorType]) -> Result<Type> {
    let inputs = layer.inputs(inputs.iter().copied())?;
    let (hidden, drive, cell) = (inputs.hidden, inputs.drives[0], layer.cell);
    let ([_, batch, units], [steps, _, _]) = (&hidden.shape[..], &drive.shape[..]) else {
        bail!(
            InvalidModel,
            "the hidden state {hidden} and the drive {drive} need 3 axes"
        );
    };
    let (dtype, directions) = (hidden.dtype, &Dim::from(layer.directions()));
    require!(dtype.is_float(), "takes floats, not {hidden}");
    require!(
        (!layer.has_bias || cell == Cell::GruResetAfter)
            && (!layer.has_peepholes || cell.is_lstm())
            && (!layer.is_quantized || cell.is_lstm() && dtype == DType::F32),
        "the flags do not suit this cell of {dtype}"
    );
    let codes = match inputs.weights.dtype {
        _ if !layer.is_quantized => dtype,
        DType::U8 => DType::U8,
        _ => DType::I8,
    };
    let (gates, looks) = (&(units * cell.gates()), &(units * 3));
    let check = |name: &str, given: Option<&TensorType>, dtype, shape: &[&Dim]| {
        let expected = typed(dtype, Shape::new(shape.iter().copied()));
        match given.filter(|&given| *given != expected) {
            Some(given) => bail!(InvalidModel, "the {name} must be {expected}, not {given}"),
            None => Ok(()),
        }
    };
    let (state, rows) = ([directions, batch, units], &(directions * gates));
    check("hidden state", Some(hidden), dtype, &state)?;
    check("weights", Some(inputs.weights), codes, &[rows, units])?;
    for drive in inputs.drives {
        check("drive", Some(drive), dtype, &[steps, batch, gates])?;
    }
    check("cell state", inputs.memory, dtype, &state)?;
    check("bias", inputs.bias, dtype, &[directions, gates])?;
    check("peepholes", inputs.peepholes, dtype, &[directions, looks])?;
    check("lengths", inputs.lengths, DType::I64, &[batch])?;
    if let Some([scales, zeros]) = inputs.quantization {
        check("scales", Some(scales), dtype, &[directions, gates])?;
        check("zero points", Some(zeros), codes, &[directions, gates])?;
    }
    let count = steps * usize::from(layer.gives_sequence) + cell.states();
    Ok(tensor(dtype, Shape::new([&count].into_iter().chain(state))))
}
