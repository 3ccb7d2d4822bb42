use tachylite_ir::{DType, Scalar, Tensor};

use crate::harness::{Scale, check, check_at, check_on, tensor};

/// Values at which operators tend to go wrong.
fn extremes(dtype: DType) -> Vec<Scalar> {
    let mut values = vec![Scalar::lowest(dtype), Scalar::highest(dtype)];
    values.extend(
        [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 64, 100].map(|value| Scalar::from_i64(dtype, value)),
    );
    if dtype.is_float() {
        let floats = [
            -0.0,
            0.5,
            -0.5,
            1.5,
            2.5,
            -2.5,
            1e-3,
            255.5,
            -128.5,
            6e4,
            3e9,
            -3e9,
            2e19,
            f64::NAN,
        ];
        values.extend(floats.map(|value| Scalar::from_f64(dtype, value)));
    }
    values
}

/// Two tensors that hold every pair of extremes between them.
fn pairs(dtype: DType) -> [Tensor; 2] {
    let values = extremes(dtype);
    let count = values.len();
    [1, count].map(|period| {
        tensor(dtype, &[count * count], |index| {
            values[index / period % count]
        })
    })
}

#[test]
fn every_operator_on_the_extremes_of_every_type() {
    for &dtype in DType::ALL {
        let (unary, binary) = match dtype {
            DType::Bool => ("not", "and or xor equal"),
            _ if dtype.is_integer() => (
                "neg abs sign not",
                "add sub mul div rem pow min max and or xor shift_left shift_right equal less less_equal",
            ),
            _ => (
                "neg abs sign floor ceil round sqrt rsqrt exp log sin cos atan tanh erf sigmoid gelu gelu_tanh",
                "add sub mul div rem pow min max equal less less_equal",
            ),
        };
        let unary = unary.split(' ').map(|op| format!("{op} %x"));
        let binary = binary.split(' ').map(|op| format!("{op} %x, %y"));
        let casts = DType::ALL.iter().map(|target| format!("cast {target} %x"));
        let inputs = pairs(dtype);
        let count = inputs[0].len();
        for operation in unary
            .chain(binary)
            .chain(casts)
            .chain(["select %same, %x, %y".to_owned()])
        {
            let body = format!(
                r#"%x = parameter "x" : {dtype}[{count}]
                %y = parameter "y" : {dtype}[{count}]
                %same = cast bool %y
                %z = {operation}
                return %z"#
            );
            check_on(&body, &inputs, Scale::Element(0.5));
        }
    }
}

#[test]
fn vector_functions_keep_their_stated_error() {
    const COUNT: usize = 20_001;
    let tiny = f64::from(f32::MIN_POSITIVE);
    for (op, from, to, least) in [
        ("exp", -87.0, 88.7, tiny),
        ("sigmoid", -87.0, 30.0, tiny),
        ("tanh", -10.0, 10.0, tiny),
        ("erf", -5.0, 5.0, tiny),
        ("atan", -4.0, 4.0, tiny),
        ("atan", -1e4, 1e4, tiny),
        ("gelu", -12.0, 12.0, 0.5),
        ("gelu_tanh", -12.0, 12.0, 0.5),
        ("log", 0.0, 4.0, tiny),
        ("log", 0.0, 1e-37, tiny),
        ("log", 0.0, 3e38, tiny),
        ("sin", -7.0, 7.0, 0.25),
        ("sin", -1e5, 1e5, 0.25),
        ("cos", -7.0, 7.0, 0.25),
        ("cos", -3e3, 3e3, 0.25),
    ] {
        let value = |index| from + (to - from) * index as f64 / (COUNT - 1) as f64;
        let input = tensor(DType::F32, &[COUNT], |index| {
            Scalar::from_f64(DType::F32, value(index))
        });
        let body = format!(r#"%x = parameter "x" : f32[{COUNT}] %y = {op} %x return %y"#);
        check_on(&body, &[input], Scale::Element(least));
    }
}

#[test]
fn runs_of_operators_that_share_a_loop() {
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
        "%a = cast i8 %x %b = cast u8 %a %c = literal u8[1] {128} %d = broadcast [841] %c %z = xor %b, %d",
        "%a = cast i8 %x %b = literal i8[1] {-128} %c = broadcast [841] %b %z = xor %a, %c",
        "%a = sigmoid %x %z = mul %a, %x",
        "%a = sigmoid %x %z = mul %a, %y",
        "%a = less %x, %zero %b = mul %x, %half %z = select %a, %b, %x",
        "%a = less %y, %zero %b = mul %x, %half %z = select %a, %b, %x",
    ] {
        let constants = [("zero", 0.0), ("half", 0.5), ("two", 2.0)].map(|(name, value)| {
            format!(
                "%one_{name} = literal f32[1] {{{value}}} %{name} = broadcast [841] %one_{name}"
            )
        });
        let body = format!(
            r#"%x = parameter "x" : f32[841] %y = parameter "y" : f32[841] {} {steps} return %z"#,
            constants.join(" ")
        );
        check_on(&body, &pairs(DType::F32), Scale::Element(0.5));
    }
}

#[test]
fn broadcasts_and_views_of_any_shape() {
    check_at(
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
        &[[3, 5, 7], [1, 1, 1], [0, 2, 2], [2, 700, 3], [9, 40, 1100]],
    );
}

#[test]
fn positions_and_sizes_as_values() {
    check_at(
        r#"%x = parameter "x" : f32[s0]
        %positions = iota f32 s0
        %size = dim_value 2*s0 + 1
        %y = add %x, %positions
        %counted = iota i32 s0
        return %y, %size, %counted"#,
        &[[3000], [1], [0]],
    );
}

#[test]
fn half_floats_are_rounded_by_a_cast() {
    check(
        r#"%x = parameter "x" : f32[100]
        %narrow = cast f16 %x
        %wide = cast f32 %narrow
        %lost = sub %x, %wide
        return %lost"#,
    );
}

#[test]
fn bit_casts_keep_every_bit() {
    for (integer, other) in [
        ("u8", "i8"),
        ("u16", "f16"),
        ("i16", "bf16"),
        ("u32", "f32"),
        ("i64", "f64"),
    ] {
        check(&format!(
            r#"%x = parameter "x" : {integer}[40, 33]
            %float = bit_cast {other} %x
            %turned = transpose [1, 0] %float
            %y = bit_cast {integer} %turned
            return %y"#
        ));
    }
}

#[test]
fn numbers_that_are_the_same_everywhere_outlast_the_steps_around_them() {
    check_at(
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
        &[[1, 1], [3000, 1], [1, 5000], [70, 300], [3, 2500]],
    );
}
