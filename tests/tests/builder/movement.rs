//! Operators that move elements to fixed places.

use tachylite::{DType, Extent, Operator, Program, Result, Session, Tensor};
use tachylite_tests::{oracle, run};

use crate::{case, check, counting, floats, reloaded};

#[test]
fn axes_are_added_removed_and_repeated() {
    let (x, row, other) = (
        counting(&[2, 3]),
        counting(&[1, 3]),
        floats(&[1, 3], [7, 8, 9]),
    );
    check(
        &[2, 3],
        &[
            case(Operator::unsqueeze(2), &[&x], &[2, 3, 1], 0..6),
            case(Operator::squeeze(0), &[&row], &[3], 0..3),
            case(Operator::reshape(&[Extent::Unknown]), &[&x], &[6], 0..6),
            case(Operator::reverse(1), &[&x], &[2, 3], [2, 1, 0, 5, 4, 3]),
            case(Operator::slice(1, 1..3), &[&x], &[2, 2], [1, 2, 4, 5]),
            case(
                Operator::tile(&[2, 2]),
                &[&row],
                &[2, 6],
                [0, 1, 2].repeat(4),
            ),
            case(
                Operator::stack(2),
                &[&row, &other],
                &[1, 3, 2],
                [0, 7, 1, 8, 2, 9],
            ),
            case(Operator::axis_size(1), &[&x], &[], [3]),
            case(Operator::iota(DType::I32, 4.into()), &[], &[4], 0..4),
        ],
    );
}

#[test]
fn padding_and_triangles() {
    let (x, row) = (floats(&[2, 3], 1..7), floats(&[3], [1, 2, 3]));
    check(
        &[2, 3],
        &[
            case(
                Operator::pad(&[(1, 2)], 9.0),
                &[&row],
                &[6],
                [9, 1, 2, 3, 9, 9],
            ),
            case(
                Operator::pad_edge(&[(1, 0), (0, 1)]),
                &[&x],
                &[3, 4],
                [1, 2, 3, 3, 1, 2, 3, 3, 4, 5, 6, 6],
            ),
            case(
                Operator::pad_reflect(&[(2, 3)]),
                &[&row],
                &[8],
                [3, 2, 1, 2, 3, 2, 1, 2],
            ),
            case(
                Operator::pad_wrap(&[(1, 4)]),
                &[&row],
                &[8],
                [3, 1, 2, 3, 1, 2, 3, 1],
            ),
            case(
                Operator::lower_triangle(0),
                &[&x],
                &[2, 3],
                [1, 0, 0, 4, 5, 0],
            ),
            case(
                Operator::lower_triangle(-1),
                &[&x],
                &[2, 3],
                [0, 0, 0, 4, 0, 0],
            ),
            case(
                Operator::upper_triangle(1),
                &[&x],
                &[2, 3],
                [0, 2, 3, 0, 0, 6],
            ),
        ],
    );
}

#[test]
fn one_program_serves_every_size_of_a_name() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let x = program.add_parameter(main, "x", DType::F32, &["length".into()])?;
    let positions =
        program.add_instruction(main, Operator::iota(DType::F32, "length".into()), &[])?;
    let reversed = program.add_instruction(main, Operator::reverse(0), &[x])?;
    program.add_instruction(main, Operator::add(), &[reversed, positions])?;
    let session = Session::new(reloaded(program)?, &oracle())?;
    for length in [5, 0, 1, 2] {
        let wanted = Tensor::vector(vec![length as f32 - 1.0; length]);
        assert_eq!(run(&session, &[counting(&[length])])?, [wanted]);
    }
    Ok(())
}

#[test]
fn an_operator_that_changes_nothing_is_still_a_node_and_can_be_saved() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let x = program.add_parameter(main, "x", DType::F32, &[2.into()])?;
    let same =
        program.add_instruction(main, Operator::broadcast(&[2.into()]).named("same"), &[x])?;
    assert_ne!(same, x);
    let session = Session::new(reloaded(program)?, &oracle().pin_node("same", 0))?;
    assert_eq!(run(&session, &[counting(&[2])])?, [counting(&[2])]);
    Ok(())
}
