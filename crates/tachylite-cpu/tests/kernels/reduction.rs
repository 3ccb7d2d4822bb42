use tachylite_ir::Tensor;

use crate::harness::{FLOATS, Scale, check_at, check_on, numbers};

#[test]
fn reductions_over_every_set_of_axes() {
    for reduction in ["sum", "mean", "max", "min"] {
        for axes in ["0", "1", "2", "0, 1", "0, 2", "1, 2", "0, 1, 2"] {
            check_at(
                &format!(
                    r#"%x = parameter "x" : f32[s0, s1, s2]
                    %positive = abs %x
                    %y = reduce {reduction} axes=[{axes}] %positive
                    %z = sqrt %y
                    return %z"#
                ),
                &[
                    [3, 5, 7],
                    [1, 1, 1],
                    [0, 4, 2],
                    [2, 49, 300],
                    [1, 3000, 20],
                    [40, 2, 1030],
                ],
            );
        }
    }
}

#[test]
fn reductions_of_every_type() {
    for dtype in numbers() {
        for reduction in ["sum", "product", "max", "min"] {
            check_at(
                &format!(
                    r#"%x = parameter "x" : {dtype}[20, s0]
                    %y = reduce {reduction} axes=[1] %x
                    return %y"#
                ),
                &[[5], [0], [37]],
            );
        }
    }
}

#[test]
fn an_extreme_is_found_anywhere_in_a_long_row() {
    const LENGTH: usize = 5003;
    for (reduction, peak) in [("max", 9.0), ("min", -9.0), ("max", f32::NAN)] {
        let places = [0, 1023, 1024, 2600, LENGTH - 1];
        let element = |at: usize| match at % LENGTH == places[at / LENGTH] {
            true => peak,
            false => (at as f32).sin(),
        };
        let rows = Tensor::new([5, LENGTH], Vec::from_iter((0..5 * LENGTH).map(element))).unwrap();
        let body = format!(
            r#"%x = parameter "x" : f32[5, {LENGTH}]
            %y = reduce {reduction} axes=[1] %x
            return %y"#
        );
        check_on(&body, &[rows], Scale::Largest);
    }
}

#[test]
fn a_long_sum_loses_few_digits() {
    let body = r#"%x = parameter "x" : f32[4194304] %y = reduce sum axes=[0] %x return %y"#;
    check_on(
        body,
        &[Tensor::vector(vec![0.1_f32; 1 << 22])],
        Scale::Largest,
    );
}

#[test]
fn softmax_and_norms() {
    for dtype in FLOATS {
        for function in [
            "softmax",
            "normalize layer epsilon=1e-5",
            "normalize rms epsilon=1e-5",
        ] {
            check_at(
                &format!(
                    r#"%x = parameter "x" : {dtype}[s0, s1]
                    %row = parameter "row" : {dtype}[1, s1]
                    %gain = broadcast [s0, s1] %row
                    %negated = neg %x
                    %y = {function} %negated
                    %z = mul %y, %gain
                    return %z"#
                ),
                &[[5, 33], [1, 1], [0, 3], [3, 0], [70, 384], [2, 9001]],
            );
        }
    }
}

#[test]
fn nan_and_infinity_stay_in_their_rows() {
    let mut values = vec![1.0_f32; 4 * 21];
    (values[20], values[21], values[50]) = (f32::NAN, f32::NEG_INFINITY, f32::INFINITY);
    for function in [
        "softmax",
        "reduce max axes=[1]",
        "reduce min axes=[0]",
        "reduce sum axes=[1]",
        "scan max",
        "top_k largest count=1",
        "top_k smallest count=1",
        "top_k largest count=21",
        "window_reduce max size=[2, 1]",
    ] {
        let body = format!(r#"%x = parameter "x" : f32[4, 21] %y = {function} %x return %y"#);
        check_on(
            &body,
            &[Tensor::new([4, 21], &values[..]).unwrap()],
            Scale::Largest,
        );
    }
}

#[test]
fn scans_and_rankings_of_every_type() {
    for dtype in numbers() {
        for function in [
            "scan sum",
            "scan product",
            "scan min",
            "top_k largest count=1",
            "top_k smallest count=3",
            "top_k largest count=s1",
        ] {
            check_at(
                &format!(r#"%x = parameter "x" : {dtype}[s0, s1] %y = {function} %x return %y"#),
                &[[4, 3], [0, 5], [3, 2500], [300, 21]],
            );
        }
    }
}

#[test]
fn suppression_keeps_the_best_of_overlapping_boxes() {
    for limit in [0, 4, 1000] {
        check_at(
            &format!(
                r#"%boxes = parameter "boxes" : f32[2, s0, 4]
                %scores = parameter "scores" : f32[2, 3, s0]
                %limit = literal i64[] {{{limit}}}
                %overlap = literal f32[] {{0.2}}
                %least = literal f32[] {{-0.5}}
                %y = non_max_suppression %boxes, %scores, %limit, %overlap, %least
                return %y"#
            ),
            &[[200], [1], [0]],
        );
    }
}
