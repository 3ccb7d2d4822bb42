//! Attention over a paged KV cache, and the writes to such a cache.

use fastrand::Rng;
use itertools::iproduct;
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::{
    Case, Runner, Tuning, VULKAN, module, on_every_target, operator, tensor,
};

on_every_target!(
    rows_are_written_into_their_slots,
    keys_are_rotated_as_they_are_written,
    decode_of_sequences_of_different_lengths,
    prefill_after_any_past,
    soft_caps_sinks_and_biases,
    heads_and_blocks_of_any_size,
    queries_that_see_nothing,
    lengths_and_blocks_are_clamped,
    one_binding_serves_every_length,
    a_layer_writes_its_keys_and_then_attends_to_them,
    a_single_new_key_is_seen_wherever_it_is_written,
);

/// The sizes of one paged attention.
#[derive(Clone, Copy)]
struct Paged<'a> {
    dtype: DType,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    /// Of keys, and of values.
    head_sizes: [usize; 2],
    block_size: usize,
    lengths: &'a [usize],
}

const DECODE: Paged = Paged {
    dtype: DType::F32,
    heads: 6,
    kv_heads: 2,
    queries: 1,
    head_sizes: [32, 32],
    block_size: 64,
    lengths: &[1, 64, 65, 300],
};

const PREFILL: Paged = Paged {
    queries: 70,
    lengths: &[70, 201],
    ..DECODE
};

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

impl Paged<'_> {
    /// Blocks are shuffled, and whatever lies beyond a length is NaN or names no block.
    fn case(self, attributes: &str) -> Case {
        let Self {
            dtype,
            heads,
            kv_heads,
            queries,
            block_size,
            lengths,
            ..
        } = self;
        let (batch, longest) = (lengths.len(), lengths.iter().max().unwrap());
        let width = longest.div_ceil(block_size).next_power_of_two().max(4);
        let (capacity, slots) = (width * block_size, batch * width * block_size);
        let mut random = Rng::with_seed(16);
        let mut blocks = Vec::from_iter(0..batch * width);
        random.shuffle(&mut blocks);
        let is_live = |sequence: usize, position: usize| position < lengths[sequence];
        let table = tensor(DType::I32, &[batch, width], |entry| {
            match is_live(entry / width, entry % width * block_size) {
                true => blocks[entry] as f64,
                false => [-7.0, 1e9][entry % 2],
            }
        });
        let mut holds_key = vec![false; slots];
        for (sequence, position) in iproduct!(0..batch, 0..capacity) {
            let block = blocks[sequence * width + position / block_size];
            holds_key[block * block_size + position % block_size] = is_live(sequence, position);
        }
        let mut number = |is_live| {
            if is_live {
                2.0 * random.f64() - 1.0
            } else {
                f64::NAN
            }
        };
        let query = tensor(dtype, &[batch, heads, queries, self.head_sizes[0]], |_| {
            number(true)
        });
        let [keys, values] = self.head_sizes.map(|size| {
            tensor(dtype, &[slots, kv_heads, size], |at| {
                number(holds_key[at / (kv_heads * size)])
            })
        });
        let lengths = tensor(DType::I32, &[batch], |sequence| lengths[sequence] as f64);
        let mut inputs = vec![query, keys, values, table, lengths];
        if attributes.contains("bias") {
            inputs.push(tensor(dtype, &[batch, heads, queries, capacity], |at| {
                number(is_live(at / (heads * queries * capacity), at % capacity))
            }));
        }
        if attributes.contains("sinks") {
            inputs.push(tensor(dtype, &[batch, heads, queries, 1], |_| {
                4.0 * number(true)
            }));
        }
        let (softcap, rest) = match attributes.strip_prefix("softcap=2") {
            Some(rest) => ("softcap=2", rest),
            None => ("", attributes),
        };
        let text = format!("paged_attention scale=0.6 {softcap} block_size={block_size} {rest}");
        let types = inputs
            .iter()
            .map(|input| format!("{}{:?}", input.dtype(), input.shape()));
        let case = operator(&text, &Vec::from_iter(types));
        (inputs.into_iter().enumerate())
            .fold(case, |case, (position, input)| case.given(position, input))
    }
}

fn rows_are_written_into_their_slots(on: &Runner) {
    for (dtype, row) in [
        ("f32", ", 2, 8"),
        ("f16", ", 3, 5"),
        ("u8", ", 6"),
        ("i64", ""),
    ] {
        let state = format!("{dtype}[s0{row}]");
        let operands = [state, "i32[5]".to_owned(), format!("{dtype}[5{row}]")];
        // A negative index counts from the end, and one that is out of range writes nothing.
        operator("scatter_in_place", &operands)
            .given(1, Tensor::vector([7, 0, -2, 40, -41]))
            .at(&[[12], [40], [300]])
            .fuses_into(1)
            .check(on);
    }
    operator("scatter_in_place", &["f32[9, 4]", "i64[s0]", "f32[s0, 4]"])
        .at(&[[0]])
        .check(on);
}

/// Rotates `%x : f16[2, HEADS, 1, 32]` by `%cosine` and `%sine`, as the frontend does.
fn rotation(name: &str, heads: usize) -> String {
    let pairs = format!("[2, {heads}, 1, 2, 16]");
    format!(
        r#"%{name}_halves = reshape {pairs} %{name}
        %{name}_partners = slice axis=3 start=1 length=2 step=-1 %{name}_halves
        %{name}_cosines = broadcast {pairs} %cosine
        %{name}_sines = broadcast {pairs} %sine
        %{name}_straight = mul %{name}_halves, %{name}_cosines
        %{name}_crossed = mul %{name}_partners, %{name}_sines
        %{name}_sum = add %{name}_straight, %{name}_crossed
        %{name}_rotated = reshape [2, {heads}, 1, 32] %{name}_sum"#
    )
}

const KEY_WRITE: &str = r#"%keys = parameter "keys" : f16[256, 2, 32]
    %slots = parameter "slots" : i32[2]
    %key = parameter "key" : f16[2, 2, 1, 32]
    %cosine = parameter "cosine" : f16[2, 1, 1, 1, 16]
    %sine = parameter "sine" : f16[2, 1, 1, 2, 16]"#;

fn keys_are_rotated_as_they_are_written(on: &Runner) {
    let rotation = rotation("key", 2);
    module(&format!(
        "{KEY_WRITE} {rotation}
        %rows = reshape [2, 2, 32] %key_rotated
        %written = scatter_in_place %keys, %slots, %rows
        return %written"
    ))
    .given(1, Tensor::vector([200, 3]))
    .runs_only(VULKAN, "scatter_in_place")
    .check(on);
}

fn decode_of_sequences_of_different_lengths(on: &Runner) {
    for (dtype, mask) in iproduct!(TYPES, ["causal", "causal window=100"]) {
        let case = Paged { dtype, ..DECODE }.case(mask);
        // With many units the keys are split among workgroups.
        let case = case.with([Tuning::units(1), Tuning::units(64)]);
        match (dtype, mask) {
            (DType::F32, "causal") | (DType::F16, "causal window=100") => case.check(on),
            _ => case.with_other_tilings().sweep(on),
        }
    }
    let (dtype, lengths) = (DType::F16, &[4100]);
    let long = Paged {
        dtype,
        lengths,
        ..DECODE
    };
    long.case("causal").with([Tuning::units(132)]).sweep(on);
}

fn prefill_after_any_past(on: &Runner) {
    let masks = [
        "causal",
        "causal window=50",
        "causal window=1",
        "window=20",
        "",
    ];
    for (dtype, mask) in iproduct!(TYPES, masks) {
        let case = Paged { dtype, ..PREFILL }.case(mask);
        match (dtype, mask) {
            (DType::F32, "causal window=50") | (DType::F16, "causal") => case.check(on),
            (_, "causal window=50") => case.with_other_tilings().sweep(on),
            _ => case.sweep(on),
        }
    }
    for (dtype, queries) in iproduct!(TYPES, [2, 5, 64, 257]) {
        let lengths = &[queries + 190];
        let chunk = Paged {
            dtype,
            queries,
            lengths,
            ..PREFILL
        };
        let case = chunk.case("causal window=150");
        case.with([Tuning::units(1), Tuning::units(64)]).sweep(on);
    }
}

fn soft_caps_sinks_and_biases(on: &Runner) {
    let all = "softcap=2 causal window=90 bias sinks";
    let kinds = [all, "softcap=2 causal", "causal sinks", "bias"];
    for (dtype, sizes, kind) in iproduct!(TYPES, [DECODE, PREFILL], kinds) {
        let case = Paged { dtype, ..sizes }.case(kind);
        let case = case.with([Tuning::units(64)]);
        match (dtype, sizes.queries) {
            (DType::F32, 1) | (DType::F16, 2..) if kind == all => case.check(on),
            _ if kind == all => case.with_other_tilings().sweep(on),
            _ => case.sweep(on),
        }
    }
}

fn heads_and_blocks_of_any_size(on: &Runner) {
    let sizes = [
        [64, 64],
        [80, 80],
        [96, 96],
        [128, 128],
        [256, 256],
        [20, 7],
        [300, 8],
    ];
    for (dtype, head_sizes, queries) in iproduct!(TYPES, sizes, [1, 37]) {
        let lengths = &[37, 140];
        let paged = Paged {
            dtype,
            head_sizes,
            queries,
            lengths,
            ..DECODE
        };
        paged.case("causal").sweep(on);
    }
    let groups = [(3, 3), (5, 1), (40, 2)];
    for (dtype, (heads, kv_heads), block_size, queries) in
        iproduct!([DType::F32, DType::F16], groups, [1, 16, 256], [1, 19])
    {
        let lengths = &[19, 150];
        let paged = Paged {
            dtype,
            heads,
            kv_heads,
            block_size,
            queries,
            lengths,
            ..DECODE
        };
        paged.case("causal").sweep(on);
    }
}

fn queries_that_see_nothing(on: &Runner) {
    for (dtype, sinks) in [(DType::F32, ""), (DType::F16, "sinks")] {
        // The first sequence is empty, the second is shorter than the query, and the bias hides the third.
        let (queries, lengths) = (3, &[0, 2, 100, 100]);
        let bias = tensor(dtype, &[4, 6, 3, 256], |at| match at / (6 * 3 * 256) {
            2 => f64::NEG_INFINITY,
            _ => 0.0,
        });
        let paged = Paged {
            dtype,
            queries,
            lengths,
            ..DECODE
        };
        let case = paged.case(&format!("causal bias {sinks}"));
        case.given(5, bias).check(on);
    }
}

fn lengths_and_blocks_are_clamped(on: &Runner) {
    for dtype in ["f32", "f16"] {
        let floats = ["[3, 2, 1, 16]", "[32, 1, 16]", "[32, 1, 16]"];
        let floats = floats.map(|shape| format!("{dtype}{shape}"));
        let operands = [&floats[..], &["i32[3, 2]".into(), "i32[3]".into()]].concat();
        let table = [i32::MIN, i32::MAX, 2, -1, 1, 0];
        operator("paged_attention scale=1 block_size=16 causal", &operands)
            .given(3, Tensor::new([3, 2], &table[..]).unwrap())
            .given(4, Tensor::vector([i32::MAX, 33, i32::MIN]))
            .check(on);
    }
}

fn one_binding_serves_every_length(on: &Runner) {
    let lengths = [1, 63, 64, 129, 511, 512].map(|length| Tensor::vector([length]));
    module(
        r#"%lengths = parameter "lengths" : i32[1]
        %table = parameter "table" : i32[1, 8]
        %query = parameter "query" : f16[1, 4, s0, 64]
        %keys = parameter "keys" : f16[64*s1, 1, 64]
        %values = parameter "values" : f16[64*s1, 1, 64]
        %y = paged_attention scale=0.4 block_size=64 causal %query, %keys, %values, %table, %lengths
        return %y"#,
    )
    .given_each(lengths)
    .given(
        1,
        Tensor::new([1, 8], &[3, 1, 4, 7, 5, 0, 2, 6][..]).unwrap(),
    )
    .at(&[[1, 8], [1, 11], [9, 8]])
    .with([Tuning::units(64)])
    .check(on);
}

fn a_layer_writes_its_keys_and_then_attends_to_them(on: &Runner) {
    let (key, query) = (rotation("key", 2), rotation("query", 8));
    module(&format!(
        r#"{KEY_WRITE}
        %table = parameter "table" : i32[2, 2]
        %lengths = parameter "lengths" : i32[2]
        %values = parameter "values" : f16[256, 2, 32]
        %value = parameter "value" : f16[2, 2, 32]
        %query = parameter "query" : f16[2, 8, 1, 32]
        {key} {query}
        %rows = reshape [2, 2, 32] %key_rotated
        %all_keys = scatter_in_place %keys, %slots, %rows
        %all_values = scatter_in_place %values, %slots, %value
        %heads = paged_attention scale=0.3 block_size=64 causal
            %query_rotated, %all_keys, %all_values, %table, %lengths
        %y = transpose [0, 2, 1, 3] %heads
        return %y, %all_keys, %all_values"#
    ))
    .given(1, Tensor::vector([64 + 5, 3 * 64]))
    .given(5, Tensor::new([2, 2], &[2, 1, 3, 0][..]).unwrap())
    .given(6, Tensor::vector([70, 1]))
    .expect(VULKAN, |profiles| profiles[0].len() == 3)
    .check(on);
}

/// Vulkan's attention does not wait for the write of one row, but computes the row for itself.
fn a_single_new_key_is_seen_wherever_it_is_written(on: &Runner) {
    for (dtype, size) in iproduct!(["f32", "f16", "bf16"], [64, 80, 20, 160]) {
        // The last position, an earlier one, one beyond the length, one from the end, and none.
        let slots = [64 + 35, 128 + 7, 64 + 36, -192, 256].map(|slot| Tensor::vector([slot]));
        let case = module(&format!(
            r#"%slot = parameter "slot" : i32[1]
            %table = parameter "table" : i32[1, 4]
            %lengths = parameter "lengths" : i32[1]
            %keys = parameter "keys" : {dtype}[256, 2, {size}]
            %values = parameter "values" : {dtype}[256, 2, {size}]
            %x = parameter "x" : {dtype}[1, 10, {size}]
            %projected = softmax %x
            %key = slice axis=1 start=0 length=2 %projected
            %value = slice axis=1 start=2 length=2 %projected
            %heads = slice axis=1 start=4 length=6 %x
            %query = reshape [1, 6, 1, {size}] %heads
            %stretched = rsqrt %value
            %all_keys = scatter_in_place %keys, %slot, %key
            %all_values = scatter_in_place %values, %slot, %stretched
            %mixed = paged_attention scale=0.3 block_size=64 causal
                %query, %all_keys, %all_values, %table, %lengths
            %y = softmax %mixed
            return %mixed, %y, %all_keys, %all_values"#
        ))
        .given_each(slots)
        .given(1, Tensor::new([1, 4], &[2, 1, 0, 0][..]).unwrap())
        .given(2, Tensor::vector([100]))
        .with([Tuning::units(64)])
        .runs(VULKAN, "forwarding");
        match (dtype, size) {
            ("f16", 80) | ("f32", 20) => case.check(on),
            (_, 64) => case.with_other_tilings().sweep(on),
            _ => case.sweep(on),
        }
    }
}
