//! Conversion to other precisions.

use fastrand::Rng;
use tachylite_graphs::small_numbers;
use tachylite_ir::{DType, Module, Result, Sizes, Tensor};
use tachylite_passes::{
    Ranges, Scope, convert_to_f32, convert_to_half, merge_sibling_matmuls, narrow_operands,
    observe_ranges, quantize_layers, quantize_tables, quantize_weights,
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
fn only_the_operands_of_layers_that_gain_are_narrowed_where_they_are_computed() {
    let body = r#"
        %x = parameter "x" : f32[s0, 4]
        %w = literal f32[4, 4] seed=1  %wide = literal f32[4, 5000] seed=2
        %early = tanh %x  %turned = transpose [1, 0] %early  %joined = concat axis=0 %turned, %turned
        %part = slice axis=0 start=2 length=4 %joined  %rows = transpose [1, 0] %part
        %product = matmul %rows, %w
        %sum = add %product, %x
        %y = matmul %sum, %wide
        return %y"#;
    let is_square = |module: &Module, value| module.ty(value).shape[1] == 4;
    let pass = |module: &Module| narrow_operands(module, DType::F16, Scope::ALL, &is_square);
    insta::assert_snapshot!(rewritten(&pass, body, TOLERANCE));
}

fn with_bf16_operands(module: &Module) -> Result<Module> {
    narrow_operands(module, DType::BF16, Scope::ALL, &|_, _| true)
}

#[test]
fn a_residual_is_read_as_the_narrow_operand_that_it_is_too() {
    let body = r#"
        %x = parameter "x" : f32[s0, 3, 4]  %w = literal f32[4, 1, 4] seed=1
        %skip = abs %x  %layer = conv channels_last size=[1] %skip, %w  %y = add %layer, %skip
        return %y"#;
    insta::assert_snapshot!(rewritten(&with_bf16_operands, body, 2e-2));
}

#[test]
fn siblings_with_narrow_operands_and_wide_biases_still_merge() {
    let layer = |name: &str, seed| {
        format!(
            "%w{name} = literal f32[4, 4] seed={seed}  %b{name} = literal f32[1, 4] seed={seed}
             %bias{name} = broadcast [s0, 4] %b{name}  %sums{name} = matmul %x, %w{name}
             %{name} = add %sums{name}, %bias{name}"
        )
    };
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4] {} {}
           %wk = literal f32[4, 4] seed=3  %k = matmul %x, %wk
           %y = attention scale=0.1 %q, %k, %v
           return %y"#,
        layer("q", 1),
        layer("v", 2)
    );
    let pass = |module: &Module| merge_sibling_matmuls(&with_bf16_operands(module)?);
    assert_eq!(count(&rewritten(&pass, &body, 3e-2), "matmul"), 1);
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
fn long_sums_and_counts_stay_wide() {
    for (total, divisor) in [
        ("scan sum %large", "%large"),
        (
            "window_reduce sum size=[1, 81] padding=[0:0, 40:40] %large",
            "%large",
        ),
        ("abs %large", "%count"),
    ] {
        let body = format!(
            r#"%x = parameter "x" : f32[s0, 100] {}
               %w = literal f32[100, 100] seed=1  %product = matmul %x, %w
               %large = add %product, %shift
               %n = dim_value 70000*s0  %float = cast f32 %n  %one = reshape [1, 1] %float
               %count = broadcast [s0, 100] %one
               %total = {total}  %y = div %total, {divisor}
               return %y"#,
            splat("shift", "2000.0", "s0, 100")
        );
        rewritten(&convert_to_f16, &body, TOLERANCE);
    }
}

#[test]
fn positions_times_frequencies_keep_their_digits() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 1] {}
           %positions = add %x, %past  %frequencies = literal f32[1, 2] {{1.0, 0.3}}
           %angles = matmul %positions, %frequencies  %y = cos %angles
           return %y"#,
        splat("past", "3000.0", "s0, 1")
    );
    rewritten(&convert_to_f16, &body, 0.0);
    rewritten(&calibrated, &body, 0.0);
}

#[test]
fn coordinates_are_added_in_f32_before_they_are_rounded_down() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 2] {}
           %w = literal f32[2, 2] {{0.5, 0.25, 1.0, 0.75}}  %offsets = matmul %x, %w
           %places = add %offsets, %origin  %whole = floor %places  %y = sub %whole, %origin
           return %y"#,
        splat("origin", "5000.0", "s0, 2")
    );
    rewritten(&convert_to_f16, &body, 0.0);
}

#[test]
fn a_mask_that_no_constant_shows_is_added_in_f32() {
    for tail in [
        "%both = concat axis=1 %masked, %masked  %y = softmax %both",
        "%top = reduce max axes=[1] %masked  %kept = reshape [s0, 1] %top
         %tops = broadcast [s0, 4] %kept  %shifted = sub %masked, %tops  %y = exp %shifted",
    ] {
        let module = parse(&format!(
            r#"%x = parameter "x" : f32[s0, 4]  %mask = parameter "mask" : f32[s0, 4]
               %w = literal f32[4, 4] seed=1  %scores = matmul %x, %w
               %masked = add %scores, %mask  {tail}
               return %y"#
        ));
        let inputs = [1.0, f32::MIN].map(|number| Tensor::new([1, 4], [number; 4]).unwrap());
        let [actual, expected] = [&convert_to_f16(&module).unwrap(), &module]
            .map(|module| tachylite_ref::run(module, &inputs, &Sizes(vec![1])).unwrap());
        assert_eq!(actual[0].to_f64_vec(), expected[0].to_f64_vec());
    }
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
    let layers = once.iter().filter_map(|(_, line)| match &line.op {
        tachylite_ir::Op::Literal(weights) => weights.as_quantized(),
        _ => None,
    });
    let forms = layers.map(|weights| (weights.bits(), weights.scales().block.clone()));
    assert_eq!(Vec::from_iter(forms), [(4, vec![32, 1]), (8, vec![16, 1])]);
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
    quantize_layers(module, &ranges_of(module), Scope::ALL, &|_, _| true)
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

        let module = parse(&body);
        let without_gain = quantize_layers(&module, &ranges_of(&module), Scope::ALL, &|_, _| false);
        assert_eq!(count(&without_gain.unwrap(), "round"), 0);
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
    assert!(quantize_layers(&module, &ranges, Scope::ALL, &|_, _| true).unwrap() == module);
}

/// Saved models hold these keys, so they may not change with the passes.
#[test]
fn a_layer_is_known_by_its_stored_weights_whatever_is_folded_into_them() {
    let key = |weights: &str| {
        let module = parse(&format!(
            r#"%x = parameter "x" : f32[s0, 4]  %w = literal {weights}  %y = matmul %x, %w
               return %y"#
        ));
        observe_ranges(&module).unwrap().1
    };
    let plain = key("f32[4, 3] seed=1");
    let scaled = "mul (f32[4, 3] seed=1, broadcast [4, 3] (f32[1, 3] seed=2))";
    assert_eq!(key(scaled), plain);
    assert_ne!(key("f32[4, 3] seed=2"), plain);
}
