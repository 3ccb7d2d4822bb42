//! Convolutions whose input cannot be read where it lies, which the CPU computes a band of rows at a time.

use itertools::iproduct;
use tachylite_kernel_tests::{CPU, Case, Runner, literal, module, on_every_target, operator};

use crate::{SAME, SAME_3D};

on_every_target!(
    every_kind_of_filter,
    integers_with_any_number_of_channels,
    filters_that_are_inputs,
    channels_are_moved_last,
    rows_too_long_for_a_band,
);

pub const IN_BANDS: &str = "input in bands";

/// A convolution of `x0 * x1 + x2`, which the CPU runs as one kernel.
fn of_three_inputs(ty: &str, filters: &str, attributes: &str) -> Case {
    module(&format!(
        r#"%x0 = parameter "x0" : {ty}
        %x1 = parameter "x1" : {ty}
        %x2 = parameter "x2" : {ty}
        %w = {filters}
        %scaled = mul %x0, %x1
        %x = add %scaled, %x2
        %y = conv channels_last {attributes} %x, %w
        return %y"#
    ))
    .expect(CPU, |profiles| profiles[0].len() == 1)
}

/// The case at sizes that make several bands, and then at sizes too small to.
fn in_bands(case: Case, sizes: [i64; 3]) -> Case {
    case.at(&[sizes, [3, 5, 4], [0, 5, 4]]).runs(CPU, IN_BANDS)
}

fn every_kind_of_filter(on: &Runner) {
    let same = "padding=[1:1, 1:1]";
    for (groups, filters, attributes) in [
        (1, [5, 1, 1, 40], ""),
        (1, [3, 1, 1, 40], "stride=[2, 3]"),
        (1, [3, 3, 3, 9], same),
        (1, [16, 3, 3, 16], same),
        (3, [6, 3, 3, 12], same),
        (40, [40, 3, 3, 1], same),
        (40, [40, 3, 3, 1], "stride=[2, 2] padding=[0:1, 0:1]"),
        (8, [32, 3, 3, 4], same),
        (300, [300, 5, 5, 1], "padding=[2:2, 2:2]"),
        (40, [40, 2, 3, 1], "dilation=[3, 2] padding=[40:9, 0:7]"),
    ] {
        let channels = groups * filters[3];
        let case = of_three_inputs(
            &format!("f32[s0, s1, s2, {channels}]"),
            &format!("literal f32{filters:?} seed=1"),
            &format!("size={:?} {attributes} groups={groups}", &filters[1..3]),
        );
        in_bands(case, [2, 3000 / channels, 29]).sweep(on);
    }
}

fn integers_with_any_number_of_channels(on: &Runner) {
    let types = [("u8", "i8"), ("i8", "i8"), ("i16", "i16")];
    for ((input, filters), (groups, channels)) in iproduct!(types, [(1, 37), (2, 20)]) {
        let case = of_three_inputs(
            &format!("{input}[s0, s1, s2, {}]", groups * channels),
            &format!("literal {}", literal(filters, &[4, 3, 3, channels])),
            &format!("{SAME} groups={groups} accumulator=i32"),
        );
        in_bands(case, [2, 90, 13]).sweep(on);
    }
}

fn filters_that_are_inputs(on: &Runner) {
    let filters = r#"parameter "w" : f16[3, 3, 3, 24]"#;
    let case = of_three_inputs("f16[s0, s1, s2, 24]", filters, SAME);
    in_bands(case, [1, 210, 29]).sweep(on);
}

fn channels_are_moved_last(on: &Runner) {
    for (input, filters, attributes) in [
        ("2, 20, 4001", "3, 20, 5", "size=[5] padding=[2:2]"),
        ("1, 8, 40001", "2, 8, 3", "size=[3] padding=[1:1]"),
        ("2, 20, 150, 29", "3, 20, 3, 3", SAME),
        ("2, 20, 60, 7, 9", "2, 20, 3, 3, 3", SAME_3D),
    ] {
        let operands = [
            format!("f32[{input}]"),
            format!("literal f32[{filters}] seed=1"),
        ];
        operator(&format!("conv channels_first {attributes}"), &operands)
            .runs(CPU, IN_BANDS)
            .sweep(on);
    }
}

fn rows_too_long_for_a_band(on: &Runner) {
    of_three_inputs(
        "f32[1, 3, 2100, 32]",
        "literal f32[2, 3, 3, 32] seed=1",
        SAME,
    )
    .runs_if(CPU, IN_BANDS, false)
    .sweep(on);
}
