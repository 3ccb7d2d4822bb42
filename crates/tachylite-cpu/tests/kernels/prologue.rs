//! Convolutions whose input cannot be read where it lies.

use tachylite_cpu::Options;
use tachylite_ir::{ErrorKind, Sizes};
use tachylite_target::{Data, Target};

use crate::convolution::SAME;
use crate::harness::{check_at, cpu, kernel_names, literal, parse, random_inputs};

fn is_banded(body: &str) -> bool {
    let names = kernel_names(body);
    assert_eq!(names.len(), 1, "{names:?}");
    names[0].contains("input in bands")
}

/// A convolution of `x0 * x1 + x2`.
fn of_three_inputs(dtype: &str, shape: &str, filters: &str, attributes: &str) -> String {
    format!(
        r#"%x0 = parameter "x0" : {dtype}[{shape}]
        %x1 = parameter "x1" : {dtype}[{shape}]
        %x2 = parameter "x2" : {dtype}[{shape}]
        %w = {filters}
        %scaled = mul %x0, %x1
        %x = add %scaled, %x2
        %y = conv {attributes} %x, %w
        return %y"#
    )
}

/// Checks a plan at sizes that make several bands, and then at sizes too small to.
fn check_in_bands(body: impl Fn(&str) -> String, sizes: [i64; 3]) {
    let [images, height, width] = sizes;
    let fixed = body(&format!("{images}, {height}, {width}"));
    assert!(is_banded(&fixed), "{fixed}");
    check_at(&body("s0, s1, s2"), &[sizes, [3, 5, 4], [0, 5, 4]]);
}

#[test]
fn every_kind_of_filter_reads_bands() {
    for (channels, filters, attributes) in [
        (40, "5, 1, 1, 40", "size=[1, 1]".to_owned()),
        (40, "3, 1, 1, 40", "size=[1, 1] stride=[2, 3]".to_owned()),
        (9, "3, 3, 3, 9", SAME.to_owned()),
        (16, "16, 3, 3, 16", SAME.to_owned()),
        (36, "6, 3, 3, 12", format!("{SAME} groups=3")),
        (40, "40, 3, 3, 1", format!("{SAME} groups=40")),
        (
            40,
            "40, 3, 3, 1",
            "size=[3, 3] stride=[2, 2] padding=[0:1, 0:1] groups=40".to_owned(),
        ),
        (32, "32, 3, 3, 4", format!("{SAME} groups=8")),
        (
            300,
            "300, 5, 5, 1",
            "size=[5, 5] padding=[2:2, 2:2] groups=300".to_owned(),
        ),
        (
            40,
            "40, 2, 3, 1",
            "size=[2, 3] dilation=[3, 2] padding=[40:9, 0:7] groups=40".to_owned(),
        ),
    ] {
        let body = |sizes: &str| {
            of_three_inputs(
                "f32",
                &format!("{sizes}, {channels}"),
                &format!("literal f32[{filters}] seed=1"),
                &format!("channels_last {attributes}"),
            )
        };
        check_in_bands(body, [2, 3000 / channels, 29]);
    }
}

#[test]
fn bands_hold_whole_words_of_integers() {
    for (input, weights) in [("u8", "i8"), ("i8", "i8"), ("i16", "i16")] {
        for (groups, channels) in [(1, 37), (2, 20)] {
            let body = |sizes: &str| {
                of_three_inputs(
                    input,
                    &format!("{sizes}, {}", groups * channels),
                    &format!("literal {}", literal(weights, &[4, 3, 3, channels])),
                    &format!("channels_last {SAME} groups={groups} accumulator=i32"),
                )
            };
            check_in_bands(body, [2, 90, 13]);
        }
    }
}

#[test]
fn filters_that_are_inputs_meet_bands() {
    let filters = r#"parameter "w" : f16[3, 3, 3, 24]"#;
    let attributes = format!("channels_last {SAME}");
    let body = |sizes: &str| of_three_inputs("f16", &format!("{sizes}, 24"), filters, &attributes);
    check_in_bands(body, [1, 210, 29]);
}

#[test]
fn channels_are_moved_last_in_bands() {
    for (shape, filters, attributes) in [
        ("2, 20, 4001", "3, 20, 5", "size=[5] padding=[2:2]"),
        ("1, 8, 40001", "2, 8, 3", "size=[3] padding=[1:1]"),
        ("2, 20, 150, 29", "3, 20, 3, 3", SAME),
        (
            "2, 20, 60, 7, 9",
            "2, 20, 3, 3, 3",
            "size=[3, 3, 3] padding=[1:1, 1:1, 1:1]",
        ),
    ] {
        let body = format!(
            r#"%x = parameter "x" : f32[{shape}]
            %w = literal f32[{filters}] seed=1
            %y = conv channels_first {attributes} %x, %w
            return %y"#
        );
        assert!(kernel_names(&body).concat().contains("input in bands"));
        check_at(&body, &[[]]);
    }
}

#[test]
fn lines_too_long_for_a_band_are_written_whole() {
    let body = of_three_inputs(
        "f32",
        "1, 3, 2100, 32",
        "literal f32[2, 3, 3, 32] seed=1",
        &format!("channels_last {SAME}"),
    );
    assert!(!is_banded(&body));
    check_at(&body, &[[]]);
}

#[test]
fn a_result_beyond_any_memory_is_refused_without_planning_its_bands() {
    let attributes = format!("channels_last size=[1] padding=[0:{}]", 1_u64 << 45);
    let filters = "literal f32[2, 1, 8] seed=1";
    let module = parse(&of_three_inputs("f32", "1, 4, 8", filters, &attributes));
    let sizes = Sizes::default();
    let inputs = Vec::from_iter(random_inputs(&module, &sizes).into_iter().map(Data::Host));
    let executable = cpu(1, Options::default()).compile(&module, &sizes).unwrap();
    let outputs = (executable.bind(&sizes)).and_then(|bound| bound.run(&inputs, &[], None));
    assert_eq!(outputs.unwrap_err().kind(), ErrorKind::OutOfMemory);
}
