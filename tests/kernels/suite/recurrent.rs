//! Recurrent layers. Vulkan has no kernel for them, and runs the loops that a session decomposes them into.

use tachylite_ir::DType;
use tachylite_kernel_tests::{
    CPU, Case, Runner, Tolerance, VULKAN, module, on_every_target, tensor,
};

on_every_target!(
    of_every_cell,
    of_many_units,
    of_sequences_of_different_lengths,
    by_weights_that_are_inputs,
    in_16_bits,
    by_quantised_weights,
    through_views_and_an_epilogue,
);

/// Each cell with its gates, and the flag that only it takes.
const CELLS: [(&str, usize, &str); 6] = [
    ("tanh", 1, ""),
    ("relu", 1, ""),
    ("gru", 3, ""),
    ("gru_reset_after", 3, "bias"),
    ("lstm", 4, "peepholes"),
    ("coupled_lstm", 4, "peepholes"),
];

/// A layer of `s0` steps and `s1` rows.
#[derive(Clone, Copy)]
struct Layer<'a> {
    dtype: &'a str,
    cell: &'a str,
    gates: usize,
    direction: &'a str,
    flags: &'a str,
    units: usize,
    /// The weights' type, and whether they are an input.
    weights: (&'a str, bool),
}

impl<'a> Layer<'a> {
    fn new((cell, gates, flags): (&'a str, usize, &'a str), units: usize) -> Self {
        Self {
            dtype: "f32",
            cell,
            gates,
            direction: "bidirectional",
            flags,
            units,
            weights: ("f32", false),
        }
    }

    fn directions(&self) -> usize {
        1 + usize::from(self.direction == "bidirectional")
    }

    /// The lengths, or else the weights, are the first input if they are one.
    fn case(self) -> Case {
        let Self {
            dtype,
            cell,
            direction,
            flags,
            units,
            ..
        } = self;
        let (directions, gates) = (self.directions(), self.gates * units);
        let (codes, matrix) = (self.weights.0, format!("[{}, {units}]", directions * gates));
        let input = |name: &str, ty: &str| format!("%{name} = parameter \"{name}\" : {ty}\n");
        // Weights as large as 1 would magnify the rounding of each step.
        let small = |name: &str, shape: &str, factor: f32| {
            format!(
                "%{name}_drawn = literal {dtype}{shape} seed=1  %{name}_factor = literal {dtype}[1, 1] {{{factor:?}}}
                 %{name}_factors = broadcast {shape} %{name}_factor  %{name} = mul %{name}_drawn, %{name}_factors\n"
            )
        };
        let (state, vector) = (
            format!("{dtype}[{directions}, s1, {units}]"),
            format!("[{directions}, {gates}]"),
        );
        let drive = format!("{dtype}[s0, s1, {gates}]");
        let operands = [
            ("hidden", true, input("hidden", &state)),
            (
                "weights",
                true,
                match self.weights {
                    (_, true) => input("weights", &format!("{codes}{matrix}")),
                    ("i8" | "u8", _) => format!("%weights = literal {codes}{matrix} seed=1\n"),
                    _ => small("weights", &matrix, (units as f32).sqrt().recip()),
                },
            ),
            ("first", true, input("first", &drive)),
            ("second", directions > 1, input("second", &drive)),
            ("memory", self.gates == 4, input("memory", &state)),
            ("bias", flags.contains("bias"), small("bias", &vector, 1.0)),
            (
                "peepholes",
                flags.contains("peepholes"),
                small("peepholes", &format!("[{directions}, {}]", 3 * units), 0.5),
            ),
            (
                "lengths",
                flags.contains("lengths"),
                input("lengths", "i64[s1]"),
            ),
            (
                "scales",
                flags.contains("quantized"),
                small("scales", &vector, 0.02),
            ),
            (
                "zeros",
                flags.contains("quantized"),
                format!("%zeros = literal {codes}{vector} seed=2\n"),
            ),
        ];
        let operands = operands.iter().filter(|(_, is_given, _)| *is_given);
        let names = Vec::from_iter(operands.clone().map(|(name, ..)| format!("%{name}")));
        let definitions = String::from_iter(operands.map(|(.., text)| text.as_str()));
        let names = names.join(", ");
        module(&format!(
            "{definitions} %y = recurrent {cell} {direction} {flags} {names} return %y"
        ))
        .refused_if(VULKAN, true)
    }
}

fn of_every_cell(on: &Runner) {
    for cell @ (_, _, own) in CELLS {
        let (layer, all) = (Layer::new(cell, 19), format!("clip=0.75 sequence {own}"));
        for (direction, flags) in [
            ("forward", "sequence"),
            ("reverse", ""),
            ("bidirectional", &all),
        ] {
            let case = Layer {
                direction,
                flags,
                ..layer
            }
            .case();
            case.at(&[[5, 1], [1, 1], [4, 7], [2, 50], [0, 2], [3, 0]])
                .check(on);
        }
    }
}

/// Three threads share the units of one direction, and then wait for each other after each step.
fn of_many_units(on: &Runner) {
    for cell @ (_, gates, own) in CELLS {
        let layer = Layer {
            direction: "reverse",
            flags: &format!("sequence {own}"),
            ..Layer::new(cell, if gates == 1 { 370 } else { 210 })
        };
        layer.case().at(&[[12, 1], [3, 2]]).check(on);
        let on_three_threads = layer.case().at(&[[2, 1]]).once();
        on_three_threads.runs(CPU, "each step").check(on);
    }
}

fn of_sequences_of_different_lengths(on: &Runner) {
    for cell in CELLS {
        let layer = Layer {
            flags: "sequence lengths",
            ..Layer::new(cell, 70)
        };
        let position = 3 + usize::from(layer.gates == 4);
        let lengths = tensor(DType::I64, &[6], |row| [4.0, 0.0, 2.0, -1.0, 1.0, 3.0][row]);
        layer
            .case()
            .at(&[[3, 6], [6, 6]])
            .given(position, lengths)
            .check(on);
    }
}

fn by_weights_that_are_inputs(on: &Runner) {
    for cell in CELLS {
        let layer = Layer {
            flags: "sequence",
            weights: ("f32", true),
            ..Layer::new(cell, 5)
        };
        layer.case().at(&[[3, 1], [2, 4]]).check(on);
    }
}

fn in_16_bits(on: &Runner) {
    for (dtype, cell) in [("f16", CELLS[3]), ("bf16", CELLS[4])] {
        let layer = Layer {
            dtype,
            flags: &format!("sequence {}", cell.2),
            weights: (dtype, false),
            ..Layer::new(cell, 33)
        };
        layer.case().at(&[[6, 1], [3, 5]]).check(on);
    }
}

fn by_quantised_weights(on: &Runner) {
    for (weights, units) in [(("i8", false), 131), (("u8", false), 19), (("i8", true), 6)] {
        let layer = Layer {
            flags: "sequence quantized",
            weights,
            ..Layer::new(CELLS[4], units)
        };
        // One step of states that lie on their levels has no code that could round either way.
        let levels = |index: usize| (index * 51 % 306) as f64 / 256.0 - 0.25;
        let hidden = tensor(DType::F32, &[2, 3, units], levels);
        layer.case().at(&[[1, 3]]).given(0, hidden).check(on);
        let case = layer.case().at(&[[4, 1], [3, 30]]);
        case.within(Tolerance::within(0.0, 5e-3)).check(on);
    }
}

fn through_views_and_an_epilogue(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[3, s0, 24]  %drive = transpose [1, 0, 2] %x
           %start = parameter "start" : f32[1, 1, 6]  %state = broadcast [1, 3, 6] %start
           %stored = literal f32[6, 24] seed=1  %weights = transpose [1, 0] %stored
           %all = recurrent lstm forward sequence %state, %weights, %drive, %state
           %negated = neg %all  %y = transpose [2, 0, 1, 3] %negated  return %y"#,
    )
    .at(&[[4]])
    .refused_if(VULKAN, true)
    .check(on);
}
