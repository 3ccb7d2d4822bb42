//! An instruction that does not fit is refused as it is added.

use insta::assert_snapshot;
use tachylite::{
    AttentionOptions, Combine, DType, ErrorKind, Extent, Operator, Program, Tensor, Windows,
};

use crate::{build, counting, ints};

/// Axes of size 5 and 7 are named.
#[track_caller]
fn refusal(operator: Operator, inputs: &[&Tensor]) -> String {
    let inputs = Vec::from_iter(inputs.iter().copied().cloned());
    let error = build([(&operator, &inputs[..])], &[5, 7]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidModel, "{error}");
    error.to_string()
}

#[test]
fn names_are_not_assumed_to_have_any_size() {
    let (five, seven) = (counting(&[5, 2]), counting(&[7, 2]));
    assert_snapshot!(refusal(Operator::add(), &[&five, &seven]), @"add: the shapes do not broadcast: f32[s0, 2], f32[s1, 2]");
    assert_snapshot!(refusal(Operator::reshape(&[Extent::Unknown, 4.into()]), &[&five]), @"reshape: f32[s0, 2] does not divide into parts of 4");
    assert_snapshot!(refusal(Operator::gather_elements(1), &[&five, &ints(&[2, 1], &[0, 0])]), @"gather_elements: cannot tell whether the size s0 is less than 2");
    assert_snapshot!(refusal(Operator::conv(Windows::new(), 1), &[&counting(&[1, 1, 7]), &counting(&[1, 1, 5])]), @"conv: the windows of f32[1, 1, s1] have no fixed size");
    let heads = counting(&[1, 2, 3, 5]);
    assert_snapshot!(refusal(Operator::attention(AttentionOptions::new()), &[&heads; 3]), @"attention: the size s0 is not fixed");
}

#[test]
fn types_are_never_promoted() {
    let (x, whole) = (counting(&[2]), ints(&[2], &[0, 1]));
    assert_snapshot!(refusal(Operator::scatter(0, Combine::Sum), &[&x, &whole, &whole]), @"scatter: the element types of f32[2] and i32[2] differ");
    assert_snapshot!(refusal(Operator::einsum("i,i"), &[&x, &whole]), @"einsum: the element types of f32[2] and i32[2] differ");
    assert_snapshot!(refusal(Operator::leaky_relu(0.5), &[&whole]), @"leaky_relu: takes floats, not i32[2]");
    assert_snapshot!(refusal(Operator::gather(0), &[&x, &x]), @"gather: the indices are f32[2], not i32 or i64");
    assert_snapshot!(refusal(Operator::reduce_mean(&[0]), &[&whole]), @"reduce_mean: cannot take the mean of i32[2]");
}

#[test]
fn attention_that_does_not_fit() {
    let (four, three) = (counting(&[1, 4, 2, 8]), counting(&[1, 3, 2, 8]));
    let attention = |options, inputs: &[&Tensor]| refusal(Operator::attention(options), inputs);
    let plain = AttentionOptions::new;
    assert_snapshot!(attention(plain(), &[&four, &three, &three]), @"attention: the query f32[1, 4, 2, 8] and the key f32[1, 3, 2, 8] do not fit together");
    assert_snapshot!(attention(plain(), &[&four; 2]), @"attention: takes 3 or 4 inputs, not 2");
    assert_snapshot!(attention(plain().softcap(1.0), &[&four, &four, &four, &counting(&[2, 1, 1, 1])]), @"attention: cannot broadcast f32[2, 1, 1, 1] to [1, 4, 2, 2]");
    assert_snapshot!(attention(plain().sliding_window(2), &[&four; 3]), @"attention: a sliding window needs causal attention");
    assert_snapshot!(attention(plain().softcap(0.0), &[&four; 3]), @"attention: the soft cap 0 is not a positive number");
}

#[test]
fn work_for_each_axis_is_limited_to_64_of_them() {
    let x = [counting(&[1; 65])];
    assert!(build([(&Operator::pad(&[(0, 0); 65], 0.0), &x[..])], &[]).is_ok());
    let error = build([(&Operator::tile(&[1; 65]), &x[..])], &[]).unwrap_err();
    assert_eq!(error.to_string(), "tile: a tensor is limited to 64 axes");
}

/// Operators with a number as each of their settings in turn.
fn with_setting(number: usize) -> Vec<Operator> {
    let (sum, padding) = (Combine::Sum, [(number, number); 3]);
    let mut operators = Vec::from(
        [
            Operator::unsqueeze,
            Operator::squeeze,
            Operator::reverse,
            Operator::stack,
            Operator::axis_size,
            Operator::gather,
            Operator::gather_elements,
            Operator::gather_nd,
            Operator::argmax,
            Operator::l2_normalize,
        ]
        .map(|make| make(number)),
    );
    operators.extend([
        Operator::slice(number, 0..1),
        Operator::slice(0, 1..number),
        Operator::tile(&[number; 3]),
        Operator::pad(&padding, 0.0),
        Operator::pad_reflect(&padding),
        Operator::scatter(number, sum),
        Operator::scatter_elements(number, sum),
        Operator::one_hot(number, DType::F32),
        Operator::reduce_log_sum_exp(&[number]),
        Operator::group_norm(number, 0.0),
        Operator::average_pool(&[number], Windows::new()),
        Operator::conv_transpose(Windows::new(), &[number], 1),
        Operator::conv_transpose(Windows::new(), &[], number),
        Operator::attention(AttentionOptions::new().causal(true).sliding_window(number)),
        Operator::rotary_embedding(number == 0),
    ]);
    for windows in [
        Windows::new().strides(&[number]),
        Windows::new().dilations(&[number]),
        Windows::new().padding(&padding[..1]),
    ] {
        operators.push(Operator::average_pool(&[2], windows.clone()));
        operators.push(Operator::conv_transpose(windows, &[], 1));
    }
    operators
}

#[test]
fn any_setting_on_any_inputs_is_added_or_refused_without_a_trace() {
    let mut start = Program::new();
    let main = start.main();
    let shapes: [&[usize]; 5] = [&[], &[0, 0, 0], &[2, 2, 2], &[2, 2, 2, 2], &[2]];
    let mut values = Vec::new();
    for (position, shape) in shapes.iter().enumerate() {
        let shape = Vec::from_iter(shape.iter().map(|&size| Extent::from(size)));
        values.push(
            start
                .add_parameter(main, &position.to_string(), DType::F32, &shape)
                .unwrap(),
        );
    }
    let indices = start.add_literal(main, ints(&[2, 2, 2], &[0; 8])).unwrap();
    let (before, mut outcomes) = (format!("{start:?}"), [0, 0]);
    for operator in [0, 1, 3, 1 << 40, usize::MAX]
        .into_iter()
        .flat_map(with_setting)
    {
        for &x in &values {
            for inputs in [
                &[][..],
                &[x],
                &[indices],
                &[x, x],
                &[x, indices],
                &[x, x, x],
                &[x, indices, x],
            ] {
                let mut program = start.clone();
                let is_added = program
                    .add_instruction(main, operator.clone(), inputs)
                    .is_ok();
                assert_eq!(format!("{program:?}") != before, is_added, "{operator:?}");
                outcomes[usize::from(is_added)] += 1;
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}
