//! Scalar operators, casts, views and vector widths.

use itertools::{Itertools, iproduct};
use tachylite_ir::{DType, Scalar, Tensor};
use tachylite_kernel_tests::{
    CPU, Case, Runner, Tolerance, Tuning, VULKAN, module, on_every_target, operator, random,
    tensor, with_elements,
};

on_every_target!(
    float_operators,
    integer_operators,
    casts_between_all_types,
    chains_of_operators_that_share_a_loop,
    functions_keep_their_stated_error,
    doubles_keep_their_stated_error,
    powers_keep_their_stated_error,
    functions_keep_the_sign_of_zero,
    gelu_of_every_f16,
    narrow_integers_divide_exactly,
    wide_integers_divide_at_every_magnitude,
    widened_integers_compare_with_constants,
    a_cast_to_f16_rounds,
    casts_to_16_bit_floats_round_once,
    casts_that_are_stored_and_used,
    bytes_are_dequantized_and_quantized_in_any_layout,
    bit_casts_keep_every_bit,
    broadcasts_and_views,
    misaligned_views,
    transposes,
    positions_and_sizes_as_values,
    positions_are_compared_with_a_number_for_each_row,
    uniform_values_outlast_the_steps_around_them,
    large_tensors_go_in_vectors_whatever_their_size,
    the_vector_width_changes_the_kernel_and_not_the_result,
    a_grid_too_long_for_one_axis,
);

/// Values at which operators tend to go wrong.
fn extremes(dtype: DType) -> Vec<Scalar> {
    let mut values = vec![Scalar::lowest(dtype), Scalar::highest(dtype)];
    let whole = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, 100];
    values.extend(whole.map(|number| Scalar::from_i64(dtype, number)));
    if dtype.is_float() {
        let small = [-0.0, 1e-3, -0.3, 0.5, -0.5, 1.5, 2.5, -2.5, 6.0, f64::NAN];
        let large = [20.0, -70.0, -128.5, 255.5, 300.0, 6e4, 3e9, -3e9, 2e19];
        let floats = small.into_iter().chain(large);
        values.extend(floats.map(|number| Scalar::from_f64(dtype, number)));
    }
    values
}

/// Instructions on `%x` and `%y`, of length `s0`, which hold every pair of extremes between them.
fn on_extremes(dtype: DType, instructions: &str) -> Case {
    let values = extremes(dtype);
    let count = values.len().pow(2);
    let [left, right] = [1, values.len()]
        .map(|period| with_elements(dtype, &[count], |at| values[at / period % values.len()]));
    let case = module(&format!(
        r#"%x = parameter "x" : {dtype}[s0]  %y = parameter "y" : {dtype}[s0]  {instructions}"#
    ));
    case.within(Tolerance::OfElement { floor: 0.01 })
        .within_on(CPU, Tolerance::FiveUlps { floor: 0.5 })
        .at(&[[count as i64]])
        .given(0, left)
        .given(1, right)
}

/// Checks the operations fused into one kernel, and then each in a kernel of its own.
#[track_caller]
fn check_operations(on: &Runner, dtype: DType, operations: &[String], is_lacked_by_vulkan: bool) {
    let case = |operations: &[String]| {
        let lines = (operations.iter().zip(0..)).map(|(line, name)| format!("%{name} = {line}\n"));
        let results = (0..operations.len())
            .map(|name| format!("%{name}"))
            .join(", ");
        let lines = String::from_iter(lines);
        on_extremes(
            dtype,
            &format!("%flag = cast bool %y {lines} return {results}"),
        )
        .refused_if(VULKAN, is_lacked_by_vulkan)
    };
    case(operations).check(on);
    for operation in operations.chunks(1) {
        case(operation).sweep(on);
    }
}

fn applied(unary: &str, binary: &str) -> Vec<String> {
    let unary = unary.split_whitespace().map(|op| format!("{op} %x"));
    let binary = binary.split_whitespace().map(|op| match op {
        "select" => "select %flag, %x, %y".to_owned(),
        _ => format!("{op} %x, %y"),
    });
    unary.chain(binary).collect()
}

const ARITHMETIC: &str = "add sub mul div min max equal less less_equal select";

fn float_operators(on: &Runner) {
    let exact = applied("neg abs sign floor ceil round sqrt rsqrt", ARITHMETIC);
    let functions = applied(
        "exp log sin cos atan tanh erf sigmoid gelu gelu_tanh",
        "rem pow",
    );
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_float()) {
        check_operations(on, dtype, &exact, false);
        check_operations(on, dtype, &functions, dtype == DType::F64);
    }
}

fn integer_operators(on: &Runner) {
    let others = applied("", "rem pow and or xor shift_left shift_right");
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_integer()) {
        check_operations(on, dtype, &applied("neg abs sign not", ARITHMETIC), false);
        check_operations(on, dtype, &others, false);
    }
    check_operations(
        on,
        DType::Bool,
        &applied("not", "and or xor equal select"),
        false,
    );
}

fn casts_between_all_types(on: &Runner) {
    let casts = Vec::from_iter(DType::ALL.iter().map(|to| format!("cast {to} %x")));
    for &dtype in DType::ALL {
        check_operations(on, dtype, &casts, false);
    }
}

fn chains_of_operators_that_share_a_loop(on: &Runner) {
    let constants = [("zero", 0.0), ("half", 0.5), ("two", 2.0)].map(|(name, value)| {
        format!("%one_{name} = literal f32[1] {{{value}}} %{name} = broadcast [s0] %one_{name}")
    });
    for steps in [
        "%a = mul %x, %half %b = add %half, %a %c = max %b, %zero %d = min %c, %two %z = mul %x, %d",
        "%a = min %x, %half %b = max %a, %two %z = sub %b, %half",
        "%a = add %x, %two %b = mul %a, %half %c = sub %two, %b %z = div %c, %two",
        "%a = mul %x, %two %b = add %a, %half %z = sub %b, %a",
        "%a = mul %x, %y %z = add %y, %a",
        "%a = div %x, %half %b = round %a %c = add %b, %two %z = cast u8 %c",
        "%a = round %x %z = cast i16 %a",
        "%a = cast i8 %x %b = cast f32 %a %c = sub %b, %two %z = mul %c, %half",
        "%a = cast i32 %x %b = cast f32 %a %z = mul %y, %b",
        "%a = cast i32 %x %b = cast f32 %a %c = mul %b, %y %z = add %x, %c",
        "%a = cast i8 %x %b = cast u8 %a %c = literal u8[1] {128} %d = broadcast [s0] %c %z = xor %b, %d",
        "%a = cast i8 %x %b = literal i8[1] {-128} %c = broadcast [s0] %b %z = xor %a, %c",
        "%a = sigmoid %x %z = mul %a, %x",
        "%a = sigmoid %x %z = mul %a, %y",
        "%a = less %x, %zero %b = mul %x, %half %z = select %a, %b, %x",
        "%a = less %y, %zero %b = mul %x, %half %z = select %a, %b, %x",
        "%a = less %half, %x %z = select %a, %y, %two",
        "%a = less %zero, %x %z = select %a, %y, %x",
        "%a = cast i32 %x %b = cast i32 %two %c = less %a, %b %z = select %c, %y, %x",
    ] {
        let constants = constants.join(" ");
        on_extremes(DType::F32, &format!("{constants} {steps} return %z")).sweep(on);
    }
}

fn functions_keep_their_stated_error(on: &Runner) {
    const COUNT: usize = 20_001;
    let tiny = f64::from(f32::MIN_POSITIVE);
    let may_flush = on.may_flush_subnormals();
    for (op, from, to, floor) in [
        ("exp", -87.0, 88.7, tiny),
        ("sigmoid", -87.0, 30.0, tiny),
        ("tanh", -10.0, 10.0, tiny),
        ("erf", -5.0, 5.0, tiny),
        ("atan", -4.0, 4.0, tiny),
        ("atan", -1e4, 1e4, tiny),
        ("gelu", -12.0, 12.0, 0.5),
        ("gelu_tanh", -12.0, 12.0, 0.5),
        ("log", 0.0, 4.0, tiny),
        ("log", if may_flush { tiny } else { 0.0 }, 1e-37, tiny),
        ("log", 0.0, 3e38, tiny),
        ("sin", -7.0, 7.0, 0.25),
        ("sin", -1e5, 1e5, 0.25),
        ("cos", -7.0, 7.0, 0.25),
        ("cos", -3e3, 3e3, 0.25),
    ] {
        let value = |position| from + (to - from) * position as f64 / (COUNT - 1) as f64;
        operator(op, &[format!("f32[{COUNT}]")])
            .within(Tolerance::OfElement {
                floor: floor.max(0.01),
            })
            .within_on(CPU, Tolerance::FiveUlps { floor })
            .given(0, tensor(DType::F32, &[COUNT], value))
            .sweep(on);
    }
}

fn doubles_keep_their_stated_error(on: &Runner) {
    const COUNT: usize = 20_001;
    for (op, from, to) in [
        ("exp", -750.0, 715.0),
        ("exp", -1.0, 1.0),
        ("sigmoid", -708.0, 40.0),
        ("tanh", -21.0, 21.0),
        ("tanh", -0.5, 0.5),
        ("tanh", -1e-300, 1e-300),
    ] {
        let value = |position| from + (to - from) * position as f64 / (COUNT - 1) as f64;
        operator(op, &[format!("f64[{COUNT}]")])
            .within(Tolerance::within(7e-16, 5e-324))
            .given(0, tensor(DType::F64, &[COUNT], value))
            .refused_if(VULKAN, true)
            .sweep(on);
    }
}

/// Bases of every magnitude, with exponents that spread the results over the whole range and beyond.
fn powers_keep_their_stated_error(on: &Runner) {
    const COUNT: usize = 20_000;
    // A GPU takes a logarithm in `f32`, whose error grows with the exponent.
    if on.name() != CPU {
        return;
    }
    let mut random = fastrand::Rng::with_seed(1);
    let pairs = Vec::from_iter((0..COUNT).map(|position| {
        let base = match position % 3 {
            0 => 1.0 + (random.f32() - 0.5) * 0.5_f32.powi(random.i32(0..22)),
            _ => f32::from_bits(random.u32(1..f32::INFINITY.to_bits())),
        };
        let exponent = (random.f64() * 290.0 - 155.0) / f64::from(base).log2();
        match position % 5 {
            0 => [-f64::from(base), exponent.round()],
            _ => [base.into(), exponent],
        }
    }));
    let operand = |side: usize| tensor(DType::F32, &[COUNT], |position| pairs[position][side]);
    operator("pow", &[format!("f32[{COUNT}]"), format!("f32[{COUNT}]")])
        .within(Tolerance::within(1.2e-7, 1.5e-45))
        .given(0, operand(0))
        .given(1, operand(1))
        .check(on);
}

/// A reciprocal turns the sign of a zero into that of an infinity, which comparisons can see.
fn functions_keep_the_sign_of_zero(on: &Runner) {
    // Vulkan does not promise it.
    if on.name() != CPU {
        return;
    }
    for (dtype, function) in [
        (DType::F32, "pow %x, %y"),
        (DType::F64, "tanh %x"),
        (DType::F64, "exp %x"),
        (DType::F64, "sigmoid %x"),
    ] {
        let instructions = format!(
            "%one = literal {dtype}[1] {{1}} %ones = broadcast [s0] %one
            %value = {function} %reciprocal = div %ones, %value %z = sign %reciprocal return %z"
        );
        on_extremes(dtype, &instructions).check(on);
    }
}

/// The CPU divides in `f64` where every operand of a block fits an `i32`.
fn narrow_integers_divide_exactly(on: &Runner) {
    let (least, most) = (i32::MIN, i32::MAX);
    let values = [
        least,
        least + 1,
        -46_341,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        46_341,
        most - 1,
        most,
    ];
    let count = values.len().pow(2);
    for dtype in [DType::I32, DType::I64, DType::U32] {
        let value = |at: usize| Scalar::from_i64(dtype, values[at % values.len()].into());
        module(&format!(
            r#"%x = parameter "x" : {dtype}[{count}]  %y = parameter "y" : {dtype}[{count}]
            %quotient = div %x, %y  %remainder = rem %x, %y  return %quotient, %remainder"#
        ))
        .given(0, with_elements(dtype, &[count], value))
        .given(
            1,
            with_elements(dtype, &[count], |at| value(at / values.len())),
        )
        .sweep(on);
    }
}

fn gelu_of_every_f16(on: &Runner) {
    let all = (0..=u16::MAX).map(|bits| Scalar::from_bits(DType::F16, bits.into()));
    let finite = Vec::from_iter(all.filter(|value| value.to_f64().is_finite()));
    operator("gelu", &[format!("f16[{}]", finite.len())])
        .given(
            0,
            with_elements(DType::F16, &[finite.len()], |at| finite[at]),
        )
        .within(Tolerance::OfElement { floor: 0.01 })
        .check(on);
}

/// NVIDIA's own 64-bit division has been seen to go wrong where it knew something of the operands.
fn wide_integers_divide_at_every_magnitude(on: &Runner) {
    const COUNT: usize = 4096;
    for dtype in [DType::I64, DType::U64] {
        let of_any_length = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let number = |_| Scalar::from_i64(dtype, random.i64(..) >> random.u32(..64));
            with_elements(dtype, &[COUNT], number)
        };
        let mut body = format!(
            r#"%x = parameter "x" : {dtype}[{COUNT}]  %y = parameter "y" : {dtype}[{COUNT}]
            %short = cast u32 %y  %widened = cast {dtype} %short  %count = iota {dtype} {COUNT}"#
        );
        let mut divisors = Vec::from(["%y", "%widened", "%count"].map(String::from));
        for constant in [6, 35, 224, 1 << 20, 4_294_967_297_i64] {
            body += &format!(
                " %c{constant} = literal {dtype}[1] {{{constant}}}
                %all{constant} = broadcast [{COUNT}] %c{constant}"
            );
            divisors.push(format!("%all{constant}"));
        }
        let mut results = Vec::new();
        for (op, dividend, divisor) in iproduct!(["div", "rem"], ["%x", "%widened"], &divisors) {
            body += &format!(" %{} = {op} {dividend}, {divisor}", results.len());
            results.push(format!("%{}", results.len()));
        }
        module(&format!("{body} return {}", results.join(", ")))
            .given(0, of_any_length(1))
            .given(1, of_any_length(2))
            .check(on);
    }
}

fn widened_integers_compare_with_constants(on: &Runner) {
    for (dtype, bound) in [("i32", 0), ("i8", -1), ("u32", 1 << 31), ("u32", -1_i64)] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[21]  %wide = cast i64 %x
            %bound = literal i64[1] {{{bound}}}  %bounds = broadcast [21] %bound
            %below = less %wide, %bounds  %above = less %bounds, %wide
            return %below, %above"#
        ))
        .check(on);
    }
}

fn a_cast_to_f16_rounds(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[100]
        %narrow = cast f16 %x
        %wide = cast f32 %narrow
        %lost = sub %x, %wide
        return %lost"#,
    )
    .sweep(on);
}

/// Each number is next to a tie of `f16` or of `bf16`, and would be that tie as an `f32`.
fn casts_to_16_bit_floats_round_once(on: &Runner) {
    // A GPU goes through `f32`.
    if on.name() != CPU {
        return;
    }
    let near_ties = |top: u32| {
        let steps = iproduct!([8, 11], [1, 3], [-1, 0, 1], [-1, 1]);
        steps.map(move |(digits, odd, nudge, sign): (u32, i64, i64, i64)| {
            sign * ((1 << top) + (odd << (top - digits)) + nudge)
        })
    };
    for (dtype, top) in [
        (DType::F64, 40),
        (DType::I32, 30),
        (DType::I64, 62),
        (DType::U64, 62),
    ] {
        let numbers = Vec::from_iter(near_ties(top));
        let element = |at: usize| match dtype {
            DType::F64 => Scalar::from_f64(dtype, numbers[at] as f64 / (1_i64 << top) as f64),
            _ => Scalar::from_i64(dtype, numbers[at]),
        };
        for target in ["f16", "bf16"] {
            operator(
                &format!("cast {target}"),
                &[format!("{dtype}[{}]", numbers.len())],
            )
            .given(0, with_elements(dtype, &[numbers.len()], element))
            .within(Tolerance::EXACT)
            .check(on);
        }
    }
}

/// A store may do the work of a cast, but not for the cast's other users.
fn casts_that_are_stored_and_used(on: &Runner) {
    for (wide, narrow) in [
        ("f32", "f16"),
        ("f32", "bf16"),
        ("i32", "i8"),
        ("i64", "u32"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : {wide}[37]  %square = mul %x, %x  %cube = mul %square, %x
            %stored = cast {narrow} %square  %used = cast {narrow} %cube  %back = cast {wide} %used
            %is_kept = equal %back, %cube
            return %stored, %used, %back, %is_kept, %square"#
        ))
        .sweep(on);
    }
}

fn bytes_are_dequantized_and_quantized_in_any_layout(on: &Runner) {
    for (dtype, order) in iproduct!(["i8", "u8"], ["0, 1", "1, 0"]) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, s1]
            %three = literal f32[1, 1] {{3}}  %zero = broadcast [s0, s1] %three
            %quarter = literal f32[1, 1] {{0.25}}  %scale = broadcast [s0, s1] %quarter
            %codes = cast f32 %x  %shifted = sub %codes, %zero  %real = mul %shifted, %scale
            %square = mul %real, %real
            %steps = div %square, %scale  %whole = round %steps  %new = add %whole, %zero
            %bytes = cast {dtype} %new  %y = transpose [{order}] %bytes
            return %y"#
        ))
        .at(&[[3, 5], [70, 67], [17, 300]])
        .sweep(on);
    }
}

fn bit_casts_keep_every_bit(on: &Runner) {
    for (from, to) in [("f32", "u32"), ("i8", "u8"), ("f16", "i16"), ("f64", "i64")] {
        operator(&format!("bit_cast {to}"), &[format!("{from}[3, 8]")]).check(on);
    }
    let pairs = [
        ("u8", "i8"),
        ("u16", "f16"),
        ("i16", "bf16"),
        ("u32", "f32"),
        ("i64", "f64"),
    ];
    for (integer, other) in pairs {
        let mut input = random(integer.parse().unwrap(), &[40, 33], 1);
        // A shader holds 16-bit floats as `f32`, and so loses a NaN's payload. It gets no NaN.
        if on.name() == VULKAN && other.ends_with("f16") {
            let (dtype, elements) = (input.dtype(), Vec::from_iter(Scalar::elements_of(&input)));
            let finite = |at: usize| Scalar::from_bits(dtype, elements[at].bits() & !0x4000);
            input = with_elements(dtype, &[40, 33], finite);
        }
        module(&format!(
            r#"%x = parameter "x" : {integer}[40, 33]
            %float = bit_cast {other} %x
            %turned = transpose [1, 0] %float
            %y = bit_cast {integer} %turned
            return %y"#
        ))
        .given(0, input)
        .sweep(on);
    }
}

fn broadcasts_and_views(on: &Runner) {
    module(
        r#"%x = parameter "x" : f16[s0, 6, 8]
        %turned = transpose [2, 0, 1] %x
        %flat = reshape [8, 6*s0] %turned
        %back = slice axis=0 start=6 length=3 step=-2 %flat
        %count = iota f16 6*s0
        %row = reshape [1, 6*s0] %count
        %rows = broadcast [3, 6*s0] %row
        %sum = add %back, %rows
        %size = dim_value 2*s0
        return %sum, %size, %x, %turned, %sum"#,
    )
    .at(&[[5], [1], [0], [7]])
    .check(on);
    module(
        r#"%x = parameter "x" : f32[s0, s1, s2]
        %column = parameter "column" : f32[s0, s1, 1]
        %row = parameter "row" : f32[1, 1, s2]
        %turned = parameter "turned" : f32[s2, s0, s1]
        %columns = broadcast [s0, s1, s2] %column
        %rows = broadcast [s0, s1, s2] %row
        %back = transpose [1, 2, 0] %turned
        %reversed = slice axis=2 start=s2 - 1 length=s2 step=-1 %x
        %scaled = mul %reversed, %columns
        %shifted = add %scaled, %rows
        %y = sub %shifted, %back
        %z = transpose [2, 1, 0] %scaled
        return %y, %z"#,
    )
    .at(&[[3, 5, 7], [1, 1, 1], [0, 2, 2], [2, 700, 3], [9, 40, 1100]])
    .sweep(on);
}

fn misaligned_views(on: &Runner) {
    for dtype in ["u8", "f16", "f32"] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[5, 35]
            %odd = slice axis=1 start=1 length=32 %x
            %even = slice axis=1 start=2 length=32 %x
            %sum = add %odd, %even
            return %sum"#
        ))
        .check(on);
    }
}

fn transposes(on: &Runner) {
    for (ty, sizes) in [
        ("f16[3, 40, s0]", [[50], [64]]),
        ("f32[2, s0, 17]", [[33], [48]]),
    ] {
        operator("transpose [0, 2, 1]", &[ty])
            .at(&sizes)
            .runs_only(VULKAN, "tiled transpose")
            .check(on);
    }
}

fn positions_and_sizes_as_values(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[s0]
        %positions = iota f32 s0
        %size = dim_value 2*s0 + 1
        %y = add %x, %positions
        %counted = iota i32 s0
        return %y, %size, %counted"#,
    )
    .at(&[[3000], [1], [0]])
    .sweep(on);
}

fn positions_are_compared_with_a_number_for_each_row(on: &Runner) {
    const COLUMNS: i64 = 1500;
    let limits = [i64::MIN, -1, 0, 1, 700, COLUMNS - 1, COLUMNS, i64::MAX];
    let literal = |first: i64| {
        format!(
            "literal i64[{COLUMNS}] {{{}}}",
            (first..first + COLUMNS).join(", ")
        )
    };
    for positions in [format!("iota i64 {COLUMNS}"), literal(0), literal(1)] {
        let mut body = format!(
            r#"%limit = parameter "limit" : i64[8, 1]  %limits = broadcast [8, {COLUMNS}] %limit
            %positions = {positions}  %line = reshape [1, {COLUMNS}] %positions
            %columns = broadcast [8, {COLUMNS}] %line
            %backwards = slice axis=1 start={COLUMNS} - 1 length={COLUMNS} step=-1 %columns
            %count = iota i64 8  %column = reshape [8, 1] %count  %rows = broadcast [8, {COLUMNS}] %column
            %diagonals = sub %columns, %rows
            %one = literal i64[1, 1] {{-3}}  %constant = broadcast [8, {COLUMNS}] %one"#
        );
        let sides = [
            "%columns, %limits",
            "%limits, %backwards",
            "%constant, %diagonals",
        ];
        let mut results = Vec::new();
        for (op, sides) in iproduct!(["less", "less_equal", "equal"], sides) {
            body += &format!(" %{} = {op} {sides}", results.len());
            results.push(format!("%{}", results.len()));
        }
        module(&format!("{body} return {}", results.join(", ")))
            .given(0, Tensor::new([8, 1], limits.to_vec()).unwrap())
            .sweep(on);
    }
}

fn uniform_values_outlast_the_steps_around_them(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[s0, s1]
        %row = parameter "row" : f32[1, s1]
        %one = parameter "one" : f32[1, 1]
        %byte = parameter "byte" : u8[1, 1]
        %gain = broadcast [s0, s1] %row
        %scale = broadcast [s0, s1] %one
        %code = broadcast [s0, s1] %byte
        %0 = mul %x, %gain
        %1 = abs %0
        %2 = neg %1
        %shift = cast f32 %code
        %both = mul %shift, %scale
        %3 = max %2, %scale
        %4 = sub %3, %both
        %y = mul %4, %x
        %sums = reduce max axes=[1] %y
        return %y, %both, %sums"#,
    )
    .at(&[[1, 1], [3000, 1], [1, 5000], [70, 300], [3, 2500]])
    .sweep(on);
}

fn large_tensors_go_in_vectors_whatever_their_size(on: &Runner) {
    for (dtype, width) in [("u8", 16), ("f16", 8), ("f32", 4)] {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, s1]
            %row = parameter "row" : {dtype}[1, s1]  %rows = broadcast [s0, s1] %row
            %column = parameter "column" : {dtype}[s0, 1]  %columns = broadcast [s0, s1] %column
            %scaled = mul %x, %rows  %y = add %scaled, %columns
            return %y"#
        ))
        .at(&[[257, 259], [512, 300]])
        .with([Tuning::units(1)])
        .runs_only(VULKAN, &format!("width {width}"))
        .check(on);
    }
}

fn of_width(width: usize) -> Tuning {
    Tuning {
        vector_width: Some(width),
        ..Tuning::default()
    }
}

fn the_vector_width_changes_the_kernel_and_not_the_result(on: &Runner) {
    for (dtype, widths) in [
        ("u8", &[1, 4, 16][..]),
        ("f16", &[1, 2, 8]),
        ("f32", &[2, 4, 16]),
        ("i64", &[1, 2]),
    ] {
        let ty = format!("{dtype}[3, 48]");
        for &width in widths {
            let name = format!("elementwise [3, 48] (width {width})");
            operator("add", &[&ty, &ty])
                .with([of_width(width)])
                .expect(VULKAN, move |profiles| profiles[0] == [&*name])
                .check(on);
        }
    }
}

fn a_grid_too_long_for_one_axis(on: &Runner) {
    // The second tiling gives each invocation one element.
    operator("not", &[format!("u8[{}]", 65536 * 128 + 77)])
        .with([of_width(1).ranked(1)])
        .runs_only(VULKAN, "(width 1)")
        .check(on);
}
