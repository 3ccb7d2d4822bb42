//! A paged decoder must give what the original gives, with one module for every past length.

use fastrand::Rng;
use tachylite_graphs::small_numbers;
use tachylite_ir::{DType, Dim, Module, Result, Sizes, Symbol, Tensor, verify};
use tachylite_passes::{DecoderInput, PagedSizes, decompose, is_causal, optimize, page_decoder};

use crate::check::{F32_TOLERANCE, count, is_close, parse, splat};
use crate::limits::Abilities;

const BLOCK_SIZE: usize = 4;
const TABLE: [i32; 4] = [3, 0, 4, 1];

/// A decoder of `s0` tokens after `s1`, whose four heads share two of keys. The `mask` has `%distance`,
/// and must give `%mask` as `[s0, s0 + s1]`.
fn decoder(mask: &str) -> Module {
    parse(&format!(
        r#"%x = parameter "x" : f32[2, 3, s0]
        %ones = parameter "ones" : i64[1, s2]
        %positions = parameter "positions" : i64[s0]
        %past = parameter "past" : f32[1, 2, s1, 3]
        %rows = transpose [0, 2, 1] %x
        %table = literal f32[32, 3] seed=1
        %embedded = gather axis=0 %table, %positions
        %unit = reshape [1, s0, 3] %embedded
        %both = broadcast [2, s0, 3] %unit
        %sum = add %rows, %both
        %new = reshape [1, 2, s0, 3] %sum
        %present = concat axis=2 %past, %new
        %spread = reshape [2, 1, s0 + s1, 3] %present
        %repeated = broadcast [2, 2, s0 + s1, 3] %spread
        %keys = reshape [4, s0 + s1, 3] %repeated
        %pair = concat axis=0 %rows, %sum

        %counts = iota i64 s0 + s1
        %row = reshape [1, s0 + s1] %counts
        %key = broadcast [s0, s0 + s1] %row
        %column = reshape [s0, 1] %positions
        %query = broadcast [s0, s0 + s1] %column
        %distance = sub %query, %key
        {zero} {lowest}
        {mask}
        %one_head = reshape [1, s0, s0 + s1] %mask
        %masks = broadcast [4, s0, s0 + s1] %one_head
        %y = attention scale=0.5 %pair, %keys, %keys, %masks
        return %y, %present"#,
        zero = splat("zero", "0", "s0, s0 + s1"),
        lowest = splat("lowest", "-3e38", "s0, s0 + s1"),
    ))
}

const INPUTS: [DecoderInput; 4] = [
    DecoderInput::Tokens,
    DecoderInput::Mask,
    DecoderInput::Positions,
    DecoderInput::Cache {
        output: 1,
        axis: 2,
        dtype: DType::F32,
    },
];

fn page(module: &Module) -> Result<Module> {
    let [table_width, blocks, states] = [3, 4, 5].map(|number| Dim::from(Symbol(number)));
    let sizes = PagedSizes {
        block_size: BLOCK_SIZE,
        table_width,
        blocks,
        states,
    };
    page_decoder(&optimize(module)?, &INPUTS, 0, &sizes)
}

/// Feeds both modules the same steps. The pool starts as NaN, which nothing may read.
fn assert_same_results(original: &Module, paged: &Module) -> Result<()> {
    let mut random = Rng::with_seed(0);
    let mut past = Tensor::new([1, 2, 0, 3], Vec::<f32>::new())?;
    let mut pool = Tensor::new([20, 2, 3], [f32::NAN; 120])?;
    for new in [3, 2, 5, 2] {
        let (before, total) = (past.shape()[2] as i64, (past.shape()[2] + new) as i64);
        let x = small_numbers(&mut random, DType::F32, &[2, 3, new]);
        let ones = Tensor::new([1, total as usize], vec![1_i64; total as usize])?;
        let positions = Tensor::vector(Vec::from_iter(before..total));
        let sizes = Sizes(vec![new as i64, before, total]);
        let expected = tachylite_ref::run(original, &[x.clone(), ones, positions, past], &sizes)?;

        let tables = [Tensor::vector([total as i32]), Tensor::new([1, 4], TABLE)?];
        let inputs = [&tables[..], &[Tensor::vector([0, 0]), pool, x]].concat();
        let sizes = Sizes(vec![new as i64, -1, -1, 4, 5, 2]);
        let actual = tachylite_ref::run(paged, &inputs, &sizes)?;
        assert!(
            is_close(&actual[0], &expected[0], F32_TOLERANCE),
            "{total} in {paged}"
        );
        (past, pool) = (expected[1].clone(), actual[1].clone());
    }
    Ok(())
}

/// The flags of the paged attention that a mask becomes.
fn form_of(mask: &str) -> String {
    let original = decoder(mask);
    let paged = page(&original).unwrap();
    verify(&paged).unwrap();
    let decomposed = decompose(&paged, &Abilities::NONE).unwrap();
    assert_eq!(count(&decomposed, "paged_attention"), 0);
    for module in [&paged, &decomposed] {
        assert!(!module.symbols().contains(&Symbol(1)), "{module}");
        assert_same_results(&original, module).unwrap();
    }
    let text = paged.to_string();
    let (_, flags) = text.split_once("block_size=4").unwrap();
    flags.split_once('%').unwrap().0.trim().to_owned()
}

fn integers(name: &str, number: i64) -> String {
    format!(
        "%{name}_1 = literal i64[1, 1] {{{number}}} %{name} = broadcast [s0, s0 + s1] %{name}_1"
    )
}

const CAUSAL: &str = "%seen = less_equal %key, %query %mask = select %seen, %zero, %lowest";

#[test]
fn a_paged_step_reads_and_writes_a_pool() {
    insta::assert_snapshot!(page(&decoder(CAUSAL)).unwrap());
}

#[test]
fn comparisons_of_positions_become_a_band() {
    assert_eq!(form_of(CAUSAL), "causal");
    let window = format!(
        "{} %later = less %query, %key %far = less_equal %size, %distance
        %hidden = or %later, %far %floats = cast f32 %hidden %mask = mul %floats, %lowest",
        integers("size", 3)
    );
    assert_eq!(form_of(&window), "causal window=3");
    assert_eq!(form_of("%mask = add %zero, %zero"), "");
}

#[test]
fn a_stored_triangle_is_causal() {
    let element = |index: usize| {
        if index % 12 <= index / 12 {
            "0"
        } else {
            "-65504"
        }
    };
    let elements = Vec::from_iter((0..144).map(element)).join(", ");
    let mask = format!(
        "%triangle = literal f32[12, 12] {{{elements}}}
        %own = slice axis=0 start=s1 length=s0 %triangle
        %mask = slice axis=1 start=0 length=s0 + s1 %own"
    );
    assert_eq!(form_of(&mask), "causal");
    assert_eq!(
        form_of(&mask.replacen("0, 0, -65504", "0, 1, -65504", 1)),
        "bias"
    );
}

#[test]
fn a_triangle_after_zeros_is_causal() {
    let mask = format!(
        "{} {} {}
        %own = iota i64 s0
        %across_1 = reshape [1, s0] %own %across = broadcast [s0, s0] %across_1
        %down = transpose [1, 0] %across
        %seen = less_equal %across, %down
        %triangle = select %seen, %open, %shut
        %mask = concat axis=1 %earlier, %triangle",
        splat("earlier", "0", "s0, s1"),
        splat("open", "0", "s0, s0"),
        splat("shut", "-inf", "s0, s0")
    );
    assert_eq!(form_of(&mask), "causal");
}

#[test]
fn any_other_mask_is_a_padded_bias() {
    let slopes = "%seen = less_equal %key, %query %floats = cast f32 %distance
        %mask = select %seen, %floats, %lowest";
    // The check would fail on positions beyond the last.
    let buckets = r#"%far = abs %distance %checked = check "index" range=0:11 %far
        %biases = literal f32[12] seed=2 %mask = gather axis=0 %biases, %checked"#;
    let first_key = format!(
        "{} %seen = less %key, %size %mask = select %seen, %zero, %lowest",
        integers("size", 2)
    );
    let one_ahead = format!(
        "{} %seen = less_equal %size, %distance %mask = select %seen, %zero, %lowest",
        integers("size", -1)
    );
    for mask in [slopes, buckets, &first_key, &one_ahead] {
        assert_eq!(form_of(mask), "bias", "{mask}");
    }
}

#[test]
fn what_cannot_be_paged_is_named() {
    let masks = [
        "%floats = cast f32 %distance %mask = softmax %floats",
        "%totals = reduce sum axes=[0, 1, 3] %present %one = reshape [1, s0 + s1] %totals
        %mask = broadcast [s0, s0 + s1] %one",
    ];
    let messages = masks.map(|mask| page(&decoder(mask)).unwrap_err().to_string());
    insta::assert_snapshot!(messages.join("\n"), @r#"
    its softmax depends on the number of earlier tokens
    "past" is read by more than attention
    "#);
}

#[test]
fn a_bias_that_a_score_could_outweigh_hides_nothing() {
    let low = splat("low", "-1e4", "s0, s0 + s1");
    assert_eq!(
        form_of(&format!("{low} {}", CAUSAL.replace("%lowest", "%low"))),
        "bias"
    );
}

#[test]
fn only_a_model_whose_tokens_ignore_later_ones_is_causal() {
    let verdict = |mask: &str, factor: &str| {
        let text = format!("{:#}", decoder(mask));
        let (body, outputs) = text.rsplit_once("return ").unwrap();
        let (y, rest) = outputs.split_once(',').unwrap();
        let text = format!(
            "{body} {factor} %unit_factor = reshape [1, 1, 1] %factor
            %factors = broadcast [4, s0, 3] %unit_factor %scaled = mul {y}, %factors
            return %scaled, {rest}"
        );
        is_causal(&optimize(&text.parse().unwrap()).unwrap(), &INPUTS)
    };
    let by_past = "%length = dim_value s1 %factor = cast f32 %length";
    assert!(verdict(CAUSAL, by_past));
    assert!(!verdict("%mask = add %zero, %zero", by_past));
    assert!(!verdict(CAUSAL, &by_past.replace("s1", "s0 + s1")));
    assert!(!verdict(CAUSAL, "%factor = reduce max axes=[0, 1, 2] %0"));
}
