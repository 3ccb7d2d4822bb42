//! Conversion to other precisions.

use fastrand::Rng;
use tachylite_graphs::small_numbers;
use tachylite_ir::{DType, Module, Result, Sizes};
use tachylite_passes::{
    Ranges, Scope, convert_to_f32, convert_to_half, observe_ranges, quantize_layers,
    quantize_tables, quantize_weights,
};

use crate::check::{count, parse, rewritten, splat};

/// A few roundings to `f16`.
const TOLERANCE: f64 = 3e-3;

pub fn convert_to_f16(module: &Module) -> Result<Module> {
    convert_to_half(module, DType::F16, Scope::ALL)
}

#[test]
fn layers_become_half_between_inputs_and_outputs_that_do_not() {
    let body = r#"
        %x = parameter "x" : f32[s0, 4]
        %early = tanh %x
        %w = literal f32[4, 4] seed=1  %product = matmul %early, %w
        %sum = add %product, %early
        %y = normalize layer epsilon=1e-5 %sum
        return %y"#;
    insta::assert_snapshot!(rewritten(&convert_to_f16, body, TOLERANCE));
}

#[test]
fn what_could_overflow_stays_wide() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4] {}
           %w = literal f32[4, 4] seed=1  %product = matmul %x, %w
           %large = mul %product, %scale
           %squares = mul %large, %large
           %total = reduce sum axes=[1] %squares
           %y = sqrt %total
           return %y"#,
        splat("scale", "1000.0", "s0, 4")
    );
    insta::assert_snapshot!(rewritten(&convert_to_f16, &body, TOLERANCE));
}

#[test]
fn a_mask_of_the_lowest_f32_stays_finite() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4]  %seen = parameter "seen" : bool[1, s0] {} {}
           %m = select %seen, %zero, %lowest  %mask = broadcast [s0, s0] %m
           %y = attention scale=0.5 %x, %x, %x, %mask
           return %y"#,
        splat("zero", "0.0", "1, s0"),
        splat("lowest", "-3.4e38", "1, s0")
    );
    insta::assert_snapshot!(rewritten(&convert_to_f16, &body, TOLERANCE));
}

#[test]
fn sums_of_integers_stay_wide_until_they_are_scaled() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4] {}
           %w = literal f32[4, 4] seed=1  %product = matmul %x, %w
           %codes = cast u8 %top
           %bytes = literal u8[4, 4] {{{}}}
           %sums = matmul accumulator=i32 %codes, %bytes
           %floats = cast f32 %sums  %y = mul %floats, %product
           return %y"#,
        splat("top", "255.0", "s0, 4"),
        ["255"; 16].join(", ")
    );
    rewritten(&convert_to_f16, &body, TOLERANCE);
}

#[test]
fn widening_drops_the_roundings_and_leaves_a_table_narrow() {
    let body = r#"
        %ids = parameter "ids" : i64[s0]  %table = parameter "table" : f16[8, 4]
        %rows = gather axis=0 %table, %ids
        %w = literal f16[4, 4] seed=1  %product = matmul %rows, %w
        %wide = cast f32 %product  %lit = tanh %wide  %y = cast f16 %lit
        return %y"#;
    let widen = |module: &Module| convert_to_f32(module, Scope::ALL);
    insta::assert_snapshot!(rewritten(&widen, body, TOLERANCE));
}

#[test]
fn weights_take_four_bits_but_for_the_last_layer_s() {
    let body = r#"
        %x = parameter "x" : f32[s0, 128]
        %w = literal f32[128, 144] seed=1  %hidden = matmul %x, %w
        %head = literal f32[144, 120] seed=2  %y = matmul %hidden, %head
        return %y"#;
    let quantize = |module: &Module| quantize_weights(module, 4, Scope::ALL);
    let once = rewritten(&quantize, body, 0.1);
    let text = once.to_string();
    let layers: Vec<_> = text
        .lines()
        .filter(|line| line.contains("literal"))
        .collect();
    assert!(
        layers[0].contains("[144, 4, 32]") && layers[0].contains("{15.0}"),
        "{text}"
    );
    assert!(
        layers[1].contains("[120, 9, 16]") && layers[1].contains("{255.0}"),
        "{text}"
    );
    assert!(
        quantize(&once).unwrap() == once,
        "codes are not quantised again"
    );
}

#[test]
fn blocks_of_zeros_stay_zeros() {
    let body = r#"
        %x = parameter "x" : f32[s0, 128]
        %w = literal pad padding=[64:0, 0:4] value=0.0 (f32[64, 140] seed=1)
        %y = matmul %x, %w
        return %y"#;
    let module = rewritten(
        &|module| quantize_weights(module, 8, Scope::ALL),
        body,
        1e-2,
    );
    assert!(module.to_string().contains("cast u8"));
}

#[test]
fn a_large_table_is_gathered_as_codes_and_scales() {
    let body = r#"
        %ids = parameter "ids" : i64[s0]  %table = literal f32[32768, 64] seed=1
        %rows = gather axis=0 %table, %ids
        return %rows"#;
    let module = rewritten(&|module| quantize_tables(module, Scope::ALL), body, 1e-2);
    assert_eq!(count(&module, "gather"), 2, "{module}");
}

/// The ranges of a module's layers, over many inputs.
fn ranges_of(module: &Module) -> Ranges {
    let (observed, keys) = observe_ranges(module).unwrap();
    let (sizes, random) = (Sizes(vec![500]), &mut Rng::with_seed(1));
    let input = |(_, ty): (_, &tachylite_ir::TensorType)| {
        small_numbers(random, ty.dtype, &ty.shape.evaluate(&sizes).unwrap())
    };
    let inputs: Vec<_> = module.parameter_types().map(input).collect();
    let outputs = tachylite_ref::run(&observed, &inputs, &sizes).unwrap();
    let ranges = outputs[module.outputs().len()..].chunks(2).map(|ends| {
        let [lowest, highest] = [0, 1].map(|end| ends[end].as_slice::<f32>().unwrap());
        Vec::from_iter(lowest.iter().zip(highest).map(|(&low, &high)| [low, high]))
    });
    keys.into_iter().zip(ranges).collect()
}

fn calibrated(module: &Module) -> Result<Module> {
    quantize_layers(module, &ranges_of(module), Scope::ALL)
}

#[test]
fn each_channel_s_step_moves_into_the_weights_that_meet_it() {
    for (layout, input, weights, scale) in [
        ("channels_first", "s0, 4, 5", "6, 2, 3", "1, 4, 1"),
        ("channels_last", "s0, 5, 4", "6, 3, 2", "1, 1, 4"),
    ] {
        let body = format!(
            r#"%x = parameter "x" : f32[{input}]
               %s = literal f32[{scale}] {{1.0, 0.1, 8.0, 0.5}}  %scale = broadcast [{input}] %s
               %uneven = mul %x, %scale  %w = literal f32[{weights}] seed=1
               %y = conv {layout} size=[3] padding=[1:1] groups=2 %uneven, %w
               return %y"#
        );
        assert_eq!(count(&rewritten(&calibrated, &body, 2e-2), "round"), 1);
    }
}

#[test]
fn a_layer_whose_input_was_always_zero_stays_as_it_is() {
    let module = parse(
        r#"%x = parameter "x" : f32[s0, 2]  %w = literal f32[2, 2] seed=1  %y = matmul %x, %w
           return %y"#,
    );
    let mut ranges = ranges_of(&module);
    ranges
        .values_mut()
        .for_each(|channels| channels.fill([0.0; 2]));
    assert!(quantize_layers(&module, &ranges, Scope::ALL).unwrap() == module);
}
