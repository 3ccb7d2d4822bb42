//! Functions of one, two or three numbers.

use std::f64::consts::PI;

use tachylite::{DType, Operator, Tensor};

use crate::{Case, case, check, floats, ints};

fn of_each(operator: Operator, points: [f32; 4], function: impl Fn(f64) -> f64) -> Case {
    let wanted = points.map(|point| function(point.into()));
    case(operator, &[&floats(&[4], points)], &[4], wanted)
}

#[test]
fn transcendental_functions_agree_with_the_standard_library() {
    let (small, large) = ([-0.9, -0.001, 0.25, 0.75], [1.0, 1.5, 7.0, 20.0]);
    check(
        &[4],
        &[
            of_each(Operator::log1p(), small, f64::ln_1p),
            of_each(Operator::expm1(), small, f64::exp_m1),
            of_each(Operator::tan(), small, f64::tan),
            of_each(Operator::asin(), small, f64::asin),
            of_each(Operator::acos(), small, f64::acos),
            of_each(Operator::atanh(), small, f64::atanh),
            of_each(Operator::sinh(), large, f64::sinh),
            of_each(Operator::cosh(), large, f64::cosh),
            of_each(Operator::asinh(), large, f64::asinh),
            of_each(Operator::acosh(), large, f64::acosh),
        ],
    );
}

#[test]
fn activations_follow_their_definitions() {
    let points = [-4.0, -0.5, 1.5, 100.0];
    let softplus = |x: f64| (1.0 + x.exp()).ln();
    let gelu = |x: f64| 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    check(
        &[4],
        &[
            of_each(Operator::relu(), points, |x| x.max(0.0)),
            of_each(Operator::leaky_relu(0.25), points, |x| x.max(x / 4.0)),
            of_each(Operator::elu(2.0), points, |x| {
                x.max(0.0) + 2.0 * x.min(0.0).exp_m1()
            }),
            of_each(Operator::gelu_tanh(), points, gelu),
            of_each(Operator::silu(), points, |x| x / (1.0 + (-x).exp())),
            of_each(Operator::softplus(), points, softplus),
            of_each(Operator::mish(), points, |x| x * softplus(x).tanh()),
            of_each(Operator::hard_swish(), points, |x| {
                x * (x + 3.0).clamp(0.0, 6.0) / 6.0
            }),
        ],
    );
}

#[test]
fn integers_and_comparisons_broadcast() {
    let (x, two) = (ints(&[4], &[-7, 0, 2, 7]), Tensor::scalar(2));
    let special = floats(&[4], [f32::NAN, f32::INFINITY, 1.0, -2.0]);
    let divisors = ints(&[2, 1], &[3, -3]);
    check(
        &[4],
        &[
            case(
                Operator::modulo(),
                &[&x, &divisors],
                &[2, 4],
                [2, 0, 2, 1, -1, 0, -1, -2],
            ),
            case(Operator::shift_left(), &[&x, &two], &[4], [-28, 0, 8, 28]),
            case(Operator::shift_right(), &[&x, &two], &[4], [-2, 0, 0, 1]),
            case(Operator::not_equal(), &[&x, &two], &[4], [1, 1, 0, 1]),
            case(Operator::greater(), &[&x, &two], &[4], [0, 0, 0, 1]),
            case(Operator::greater_equal(), &[&x, &two], &[4], [0, 0, 1, 1]),
            case(
                Operator::clamp(),
                &[&x, &Tensor::scalar(-1), &two],
                &[4],
                [-1, 0, 2, 2],
            ),
            case(Operator::is_nan(), &[&special], &[4], [1, 0, 0, 0]),
            case(
                Operator::bit_cast(DType::F32),
                &[&ints(&[1], &[0x3fc0_0000])],
                &[1],
                [1.5],
            ),
        ],
    );
}
