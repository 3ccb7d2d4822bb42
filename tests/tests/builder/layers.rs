//! Reductions, norms, pools and convolutions.

use tachylite::{DType, Operator, Program, Result, Session, Tensor, Windows};
use tachylite_tests::run;

use crate::{Case, assert_close, case, check, counting, everywhere, floats, random};

#[test]
fn matmul_broadcasts_and_takes_vectors() {
    let (matrix, vector) = (
        floats(&[2, 3], [2, 5, 5, 4, -1, 3]),
        floats(&[3], [1, 0, 2]),
    );
    let stack = counting(&[2, 3, 1]);
    check(
        &[2, 3],
        &[
            case(Operator::matmul(), &[&matrix, &vector], &[2], [12, 10]),
            case(Operator::matmul(), &[&vector, &stack], &[2, 1], [4, 13]),
            case(
                Operator::matmul(),
                &[&matrix, &stack],
                &[2, 2, 1],
                [15, 5, 51, 23],
            ),
        ],
    );
}

#[test]
fn reductions_and_running_values() {
    let x = floats(&[2, 3], [2, 5, 5, 4, -1, 3]);
    let (large, with_nan) = (
        floats(&[2], [1000, 1000]),
        floats(&[3], [1.0, f32::NAN, 2.0]),
    );
    check(
        &[2, 3],
        &[
            case(Operator::argmax(1), &[&x], &[2], [1, 0]),
            case(Operator::argmin(0), &[&x], &[3], [0, 1, 1]),
            case(Operator::argmin(0), &[&with_nan], &[], [1]),
            case(
                Operator::cumulative_product(),
                &[&x],
                &[2, 3],
                [2, 10, 50, 4, -4, -12],
            ),
            case(
                Operator::cumulative_min(),
                &[&x],
                &[2, 3],
                [2, 2, 2, 4, -1, -1],
            ),
            case(
                Operator::cumulative_max(),
                &[&x],
                &[2, 3],
                [2, 5, 5, 4, 4, 4],
            ),
            case(
                Operator::reduce_log_sum_exp(&[0]),
                &[&large],
                &[],
                [1000.0 + 2_f64.ln()],
            ),
            case(
                Operator::einsum("ij,kj->ik"),
                &[&x, &counting(&[2, 3])],
                &[2, 2],
                [15, 51, 5, 23],
            ),
            case(Operator::einsum("ii"), &[&counting(&[3, 3])], &[], [12]),
        ],
    );
}

#[test]
fn norms() {
    let odds = floats(&[2], [0.0, 3_f64.ln()]);
    let channels = floats(&[1, 4, 2], [0, 0, 2, 2, 1, 7, 1, 7]);
    let (low, high) = (1.0 / 8_f64.sqrt(), 0.75);
    check(
        &[2],
        &[
            case(
                Operator::log_softmax(),
                &[&odds],
                &[2],
                [0.25_f64.ln(), 0.75_f64.ln()],
            ),
            case(
                Operator::l2_normalize(0),
                &[&floats(&[2, 2], [3, 0, -4, 0])],
                &[2, 2],
                [0.6, 0.0, -0.8, 0.0],
            ),
            // The variances are 1 and 9.
            case(
                Operator::group_norm(2, 7.0),
                &[&channels],
                &[1, 4, 2],
                [-low, -low, low, low, -high, high, -high, high],
            ),
        ],
    );
}

#[test]
fn an_average_leaves_padding_out() {
    let padded = Windows::new().strides(&[2]).padding(&[(1, 1)]);
    check(
        &[3, 5],
        &[
            case(
                Operator::average_pool(&[3], padded),
                &[&counting(&[1, 5])],
                &[1, 3],
                [0.5, 2.0, 3.5],
            ),
            case(
                Operator::average_pool(&[2, 2], Windows::new()),
                &[&counting(&[3, 3])],
                &[2, 2],
                [2, 3, 5, 6],
            ),
        ],
    );
}

/// How a transposed convolution treats one axis.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    kernel: usize,
    stride: usize,
    dilation: usize,
    padding: (usize, usize),
    extra: usize,
}

impl Axis {
    fn new(input: usize, kernel: usize, stride: usize) -> Self {
        Self {
            input,
            kernel,
            stride,
            dilation: 1,
            padding: (0, 0),
            extra: 0,
        }
    }

    fn output(&self) -> usize {
        let reach = (self.input - 1) * self.stride + (self.kernel - 1) * self.dilation + 1;
        reach + self.extra - self.padding.0 - self.padding.1
    }

    /// Each input position and tap, with the output position that their product is added to.
    fn terms(self) -> impl Iterator<Item = [usize; 3]> {
        (0..self.input * self.kernel).filter_map(move |pair| {
            let (position, tap) = (pair / self.kernel, pair % self.kernel);
            let output =
                (position * self.stride + tap * self.dilation).checked_sub(self.padding.0)?;
            (output < self.output()).then_some([position, tap, output])
        })
    }
}

/// A layer of 4 input channels and `outputs` for each group, worked out term by term.
fn transposed(axes @ [rows, columns]: [Axis; 2], outputs: usize, groups: usize) -> Case {
    let x = random(&[1, 4, rows.input, columns.input], 1);
    let weights = random(&[4, outputs, rows.kernel, columns.kernel], 2);
    let shape = [1, outputs * groups, rows.output(), columns.output()];
    let (elements, taps) = (x.to_f64_vec(), weights.to_f64_vec());
    let mut sums = vec![0.0; shape.iter().product()];
    for filter in 0..4 * outputs {
        let channel = filter / outputs;
        let output = channel / (4 / groups) * outputs + filter % outputs;
        for [row, row_tap, to_row] in rows.terms() {
            for [column, column_tap, to_column] in columns.terms() {
                sums[(output * shape[2] + to_row) * shape[3] + to_column] += elements
                    [(channel * rows.input + row) * columns.input + column]
                    * taps[(filter * rows.kernel + row_tap) * columns.kernel + column_tap];
            }
        }
    }
    let windows = Windows::new()
        .strides(&axes.map(|axis| axis.stride))
        .dilations(&axes.map(|axis| axis.dilation))
        .padding(&axes.map(|axis| axis.padding));
    let operator = Operator::conv_transpose(windows, &axes.map(|axis| axis.extra), groups);
    case(operator, &[&x, &weights], &shape, sums)
}

#[test]
fn transposed_convolutions() {
    let doubling = Axis {
        padding: (1, 1),
        extra: 1,
        ..Axis::new(5, 3, 2)
    };
    let dilated = Axis {
        dilation: 2,
        padding: (0, 3),
        ..Axis::new(7, 2, 3)
    };
    let cropped = Axis {
        padding: (6, 0),
        ..Axis::new(7, 4, 2)
    };
    check(
        &[5, 7],
        &[
            transposed([doubling, cropped], 2, 1),
            transposed([doubling, dilated], 9, 1),
            transposed([cropped, Axis::new(5, 2, 1)], 3, 2),
        ],
    );
}

#[test]
fn a_transposed_convolution_of_literal_weights_takes_any_size() -> Result<()> {
    // At the smallest size, more is cut from the input's start than there is.
    let axis = |input| Axis {
        padding: (5, 0),
        extra: 6,
        ..Axis::new(input, 3, 2)
    };
    let cases = [1, 2, 6].map(|input| transposed([axis(input), axis(2)], 9, 1));
    let mut program = Program::new();
    let main = program.main();
    let shape = [1.into(), 4.into(), "height".into(), 2.into()];
    let x = program.add_parameter(main, "x", DType::F32, &shape)?;
    let weights = program.add_literal(main, Tensor::clone(&cases[0].inputs[1]))?;
    program.add_instruction(main, cases[0].operator.clone(), &[x, weights])?;
    for options in everywhere() {
        let session = Session::new(&program, &options)?;
        for case in &cases {
            let outputs = run(&session, &case.inputs[..1])?;
            assert_close(case, &outputs[0], &session.targets()[0].name);
        }
    }
    Ok(())
}
