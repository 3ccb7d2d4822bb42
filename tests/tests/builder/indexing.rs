//! Operators that read or write at places that are data.

use tachylite::{Combine, DType, ErrorKind, Operator, Session, Tensor};
use tachylite_tests::run;

use crate::{build, case, check, counting, everywhere, floats, ints};

#[test]
fn gathers() {
    let x = counting(&[2, 3]);
    let keep = Tensor::vector([false, true]);
    check(
        &[2, 3],
        &[
            case(
                Operator::gather_elements(1),
                &[&x, &ints(&[2, 2], &[2, 0, -1, 1])],
                &[2, 2],
                [2, 0, 5, 4],
            ),
            case(
                Operator::gather_elements(0),
                &[&x, &ints(&[1, 3], &[1, 0, -1])],
                &[1, 3],
                [3, 1, 5],
            ),
            case(
                Operator::one_hot(4, DType::F32),
                &[&ints(&[2], &[1, -1])],
                &[2, 4],
                [0, 1, 0, 0, 0, 0, 0, 1],
            ),
            case(Operator::compress(), &[&x, &keep], &[1, 3], [3, 4, 5]),
        ],
    );
    check(
        &[3],
        &[
            case(
                Operator::gather_nd(0),
                &[&x, &ints(&[3, 2], &[1, 2, 0, -2, -1, 0])],
                &[3],
                [5, 1, 3],
            ),
            case(
                Operator::gather_nd(0),
                &[&x, &ints(&[1], &[1])],
                &[3],
                [3, 4, 5],
            ),
            case(
                Operator::gather_nd(1),
                &[&x, &ints(&[2, 1], &[2, 0])],
                &[2],
                [2, 3],
            ),
        ],
    );
}

#[test]
fn scatters_combine_updates_in_order() {
    let (x, twice, updates) = (
        floats(&[4], [1, 2, 3, 4]),
        ints(&[3], &[1, -1, 1]),
        floats(&[3], [7, 2, 5]),
    );
    let combined = |combine, wanted: [i32; 4]| {
        case(
            Operator::scatter(0, combine),
            &[&x, &twice, &updates],
            &[4],
            wanted,
        )
    };
    check(
        &[3, 4],
        &[
            combined(Combine::Replace, [1, 5, 3, 2]),
            combined(Combine::Sum, [1, 14, 3, 6]),
            combined(Combine::Product, [1, 70, 3, 8]),
            combined(Combine::Min, [1, 2, 3, 2]),
            combined(Combine::Max, [1, 7, 3, 4]),
        ],
    );
}

#[test]
fn scatters_write_where_gathers_read() {
    let (x, updates, nine) = (
        counting(&[2, 3]),
        floats(&[2, 2], [10, 20, 30, 40]),
        floats(&[], [9]),
    );
    let (columns, elements) = (ints(&[2], &[2, 0]), ints(&[2, 2], &[2, 2, 0, -2]));
    let (sum, replace) = (Combine::Sum, Combine::Replace);
    check(
        &[2, 3],
        &[
            case(
                Operator::scatter(1, replace),
                &[&x, &columns, &updates],
                &[2, 3],
                [20, 1, 10, 40, 4, 30],
            ),
            case(
                Operator::scatter(1, replace),
                &[&x, &Tensor::scalar(1_i64), &nine],
                &[2, 3],
                [0, 9, 2, 3, 9, 5],
            ),
            case(
                Operator::scatter(1, sum),
                &[&x, &elements, &updates],
                &[2, 3],
                [30, 41, 32, 33, 44, 35],
            ),
            case(
                Operator::scatter_elements(1, sum),
                &[&x, &elements, &updates],
                &[2, 3],
                [0, 1, 32, 33, 44, 5],
            ),
        ],
    );
    let (points, row) = (ints(&[2, 2], &[1, -1, 0, 0]), floats(&[3], [7, 8, 9]));
    check(
        &[3],
        &[
            case(
                Operator::scatter_nd(sum),
                &[&x, &points, &floats(&[2], [10, 20])],
                &[2, 3],
                [20, 1, 2, 3, 4, 15],
            ),
            case(
                Operator::scatter_nd(replace),
                &[&x, &ints(&[1], &[0]), &row],
                &[2, 3],
                [7, 8, 9, 3, 4, 5],
            ),
        ],
    );
}

#[track_caller]
fn assert_run_fails(operator: Operator, inputs: &[Tensor], named: &[usize], message: &str) {
    let program = build([(&operator, inputs)], named).unwrap();
    for options in everywhere() {
        let error = run(&Session::new(&program, &options).unwrap(), inputs).unwrap_err();
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::InvalidInput, message)
        );
    }
}

#[test]
fn an_index_out_of_range_fails_the_run() {
    let (x, one) = (counting(&[3]), floats(&[], [1]));
    let (vector, tuples) = (ints(&[2], &[0, 3]), ints(&[2, 1], &[0, 3]));
    let operators = [
        (
            "gather_elements",
            Operator::gather_elements(0),
            vec![&x, &vector],
        ),
        ("gather_nd", Operator::gather_nd(0), vec![&x, &tuples]),
        (
            "scatter",
            Operator::scatter(0, Combine::Replace),
            vec![&x, &vector, &one],
        ),
        (
            "scatter_elements",
            Operator::scatter_elements(0, Combine::Sum),
            vec![&x, &vector, &one],
        ),
        (
            "scatter_nd",
            Operator::scatter_nd(Combine::Max),
            vec![&x, &tuples, &one],
        ),
        ("one_hot", Operator::one_hot(3, DType::I32), vec![&vector]),
    ];
    for (name, operator, inputs) in operators {
        let inputs = Vec::from_iter(inputs.into_iter().cloned());
        let message = format!("{name}: the index 3 is outside the range [-3, 2]");
        assert_run_fails(operator, &inputs, &[3], &message);
    }
}

#[test]
fn a_named_axis_that_turns_out_empty_has_no_element_to_give() {
    let empty = [counting(&[2, 0])];
    let message = "argmax: the axis of size 0 has nothing to choose from";
    assert_run_fails(Operator::argmax(1), &empty, &[0], message);
    let message = "pad_edge: the axis of size 0 has nothing to pad with";
    assert_run_fails(Operator::pad_edge(&[(0, 0), (1, 0)]), &empty, &[0], message);
}
