//! A check beside each family of kernels: it finds a bad element anywhere, and none in the padding.

use tachylite::Tensor;
use tachylite::compare::Tolerance;
use tachylite_tests::{assert_gives, compile, expected, only, targets};

use crate::assert_refuses;

/// No vector or tile divides these.
const SHAPE: [usize; 2] = [37, 35];

/// Runs `body` on `%x`, of ones and twos, and then with a 0 in some places. `CHECK` is a check that
/// refuses a 0, which is what pads a vector or a tile.
#[track_caller]
fn assert_exact(body: &str) {
    let body = body.replace("CHECK", r#"check "count" range=1:1000"#);
    let text = format!("module main {{\n%x = parameter \"x\" : i32[s0, 35]\n{body}\nreturn %y\n}}");
    let count = SHAPE.iter().product();
    let with_zero_at = |place: usize| {
        let element = |at: usize| if at == place { 0 } else { 1 + at as i32 % 2 };
        [Tensor::new(SHAPE, Vec::from_iter((0..count).map(element))).unwrap()]
    };
    let good = with_zero_at(count);
    let wanted = expected(&text, &good);
    for target in targets() {
        let session = compile(&text, &only(&target)).unwrap();
        for place in [0, count / 2, count - 1] {
            let message = r#"Node "n": the count 0 is outside the range [1, 1000]"#;
            assert_refuses(&session, &with_zero_at(place), message);
        }
        assert_gives(&session, &good, &wanted, Tolerance::EXACT);
    }
}

#[test]
fn before_each_anchor() {
    for anchor in [
        "%y = transpose [1, 0] %c",
        "%y = reduce sum axes=[1] %c",
        "%y = pad padding=[1:2, 3:0] value=0 %c",
        "%y = concat axis=1 %x, %c",
        "%y = window_reduce max size=[2, 3] padding=[1:1, 1:1] %c",
        "%table = literal i32[3, 5] seed=1  %y = gather axis=0 %table, %c",
        "%table = literal i32[5, 3] seed=1  %y = gather axis=1 %table, %c",
        "%w = literal i32[35, 3] seed=1  %y = matmul %c, %w",
    ] {
        assert_exact(&format!("%c = CHECK %x from Node \"n\"  {anchor}"));
    }
}

#[test]
fn after_each_anchor() {
    for anchor in [
        "%a = reduce min axes=[1] %x",
        "%a = reduce min axes=[0] %x",
        "%a = scan min %x",
        "%a = window_reduce max size=[1, 1] %x",
        "%all = iota i32 35  %a = gather axis=1 %x, %all",
        "%floats = cast f32 %x  %tall = reshape [35*s0, 1] %floats  %w = literal f32[1, 3] {1.0, 2.0, 3.0}
         %sums = matmul %tall, %w  %a = cast i32 %sums",
        "%halves = cast f16 %x  %tall = reshape [35*s0, 1] %halves  %deep = broadcast [35*s0, 32] %tall
         %one = literal f16[1, 1] {1.0}  %w = broadcast [32, 19] %one
         %sums = matmul %deep, %w  %a = cast i32 %sums",
    ] {
        assert_exact(&format!("{anchor}  %y = CHECK %a from Node \"n\""));
    }
}

#[test]
fn the_failing_one_of_several_in_a_kernel_is_named() {
    let text = r#"module main {
        %x = parameter "x" : i32[s0]
        %first = check "divisor" non_zero %x from Div "first"
        %second = check "label" range=-1:s0 complaint="is unknown" %first from Encoder "second"
        %y = add %first, %second
        return %y
    }"#;
    for target in targets() {
        let session = compile(text, &only(&target)).unwrap();
        let x = |last: i32| [Tensor::vector(vec![-1, 3, last])];
        assert_refuses(&session, &x(0), r#"Div "first": the divisor is 0"#);
        assert_refuses(
            &session,
            &x(4),
            r#"Encoder "second": the label 4 is unknown"#,
        );
        assert_gives(
            &session,
            &x(2),
            &[Tensor::vector(vec![-2, 6, 4])],
            Tolerance::EXACT,
        );
    }
}

#[test]
fn a_large_tensor_may_be_bad_throughout() {
    let text = r#"module main {
        %x = parameter "x" : i64[s0]
        %y = check "length" range=0:9223372036854775807 %x from Node
        return %y
    }"#;
    for target in targets() {
        let session = compile(text, &only(&target)).unwrap();
        let x = [Tensor::vector(vec![-1_i64 << 40; 1 << 20])];
        assert_refuses(
            &session,
            &x,
            "Node: the length -1099511627776 is less than 0",
        );
    }
}
