//! Dead code elimination, CSE, constant folding and the rules of `simplify`.

use tachylite_passes::{eliminate_dead_code, fold_constants, simplify};

use crate::check::{count, rewritten, snapshot, splat};

#[test]
fn dead_code_goes_but_parameters_stay() {
    snapshot!(
        eliminate_dead_code,
        r#"%x = parameter "x" : f32[s0]
           %unused = parameter "unused" : f32[2]
           %dead = exp %unused
           %y = neg %x
           return %y"#
    );
}

#[test]
fn equal_instructions_and_constants_are_merged() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[2]
           %a = literal f32[2] {1.0, 2.0}
           %b = literal f32[2] {1.0, 2.0}
           %first = add %x, %a
           %second = add %x, %b
           %y = mul %first, %second
           return %y, %second"#
    );
}

#[test]
fn small_constants_are_computed_and_large_ones_become_lazy() {
    snapshot!(
        fold_constants,
        r#"%a = literal f32[2] {1.0, 2.0}
           %small = mul %a, %a
           %w = literal f32[256, 128] seed=1
           %transposed = transpose [1, 0] %w
           %large = cast f16 %transposed
           %norms = reduce max axes=[1] %w
           %row = literal f32[1, 256] seed=2
           %repeated = broadcast [256, 256] %row
           %grown = exp %repeated
           return %small, %large, %norms, %grown"#
    );
}

#[test]
fn chains_of_views_shorten() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0, 4, 6, 8]
           %a = transpose [0, 3, 1, 2] %x
           %b = reshape [s0, 8, 24] %a
           %cancelled = transpose [0, 2, 1] %b
           %c = slice axis=3 start=7 length=4 step=-2 %x
           %sliced = slice axis=3 start=1 length=2 %c
           %d = reshape [s0, 1, 192] %x
           %unit = transpose [1, 0, 2] %d
           return %cancelled, %sliced, %unit"#
    );
}

#[test]
fn work_is_done_before_it_is_repeated() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[1, 6]
           %a = broadcast [s0, 6] %x
           %b = reshape [s0, 2, 3] %a
           %c = transpose [2, 0, 1] %b
           %y = tanh %c
           %merged = reshape [6*s0] %a
           return %y, %merged"#
    );
}

#[test]
fn identities_go_and_lookalikes_stay() {
    let numbers = [("one", "1.0"), ("zero", "0.0"), ("two", "2.0")];
    let numbers = numbers
        .map(|(name, number)| splat(name, number, "s0"))
        .join(" ");
    snapshot!(
        simplify,
        format!(
            r#"%x = parameter "x" : f32[s0] {numbers}
               %a = mul %one, %x
               %b = sub %a, %zero
               %c = neg %b
               %same = neg %c
               %square = pow %x, %two
               %loses_sign = add %x, %zero
               %not_zero = mul %x, %zero
               return %same, %square, %loses_sign, %not_zero"#
        )
    );
}

#[test]
fn only_casts_that_lose_nothing_are_dropped() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0]
           %i = parameter "i" : i32[s0]
           %wide = cast f64 %x
           %same = cast f32 %wide
           %narrow = cast f16 %x
           %rounded = cast f32 %narrow
           %float = cast f64 %i
           %clamped = cast u8 %float
           return %same, %rounded, %clamped"#
    );
}

#[test]
fn padding_moves_into_windows_that_ignore_it() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[1, 2, s0]
           %w = literal f32[2, 2, 3] seed=1
           %zeros = pad padding=[0:0, 0:0, 1:2] value=0.0 %x
           %conv = conv channels_first size=[3] padding=[1:0] %zeros, %w
           %sum = window_reduce sum size=[1, 1, 3] %zeros
           %max = window_reduce max size=[1, 1, 3] %zeros
           return %conv, %sum, %max"#
    );
}

#[test]
fn concatenations_of_slices_become_views() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0, 8]
           %y = parameter "y" : f32[s0, 3]
           %low = slice axis=1 start=0 length=4 %x
           %high = slice axis=1 start=4 length=4 %x
           %mended = concat axis=1 %low, %high, %y
           %part = slice axis=1 start=9 length=2 %mended
           %negated = neg %high
           %rotated = concat axis=1 %negated, %low
           %twice = concat axis=1 %y, %y
           return %mended, %part, %rotated, %twice"#
    );
}

#[test]
fn checks_that_must_pass_are_dropped() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0]
           %count = iota i64 s0
           %all = check "index" range=-s0:s0 - 1 %count
           %maybe_too_long = check "index" range=0:7 %count
           %uneven = literal i32[3] {3, -1, 7}
           %constant = check "divisor" non_zero %uneven
           %size = dim_value s0
           %maybe_empty = check "divisor" non_zero %size
           return %all, %maybe_too_long, %constant, %maybe_empty"#
    );
}

#[test]
fn evenly_spaced_gathers_become_views() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0, 4]
           %doubling = literal i64[8] {0, 0, 1, 1, 2, 2, 3, 3}
           %upsampled = gather axis=1 %x, %doubling
           %last = literal i64[] {-1}
           %column = gather axis=1 %x, %last
           %past_the_end = literal i64[3] {2, 3, 4}
           %clamped = gather axis=1 %x, %past_the_end
           %count = iota i64 s0
           %maybe_too_long = gather axis=1 %x, %count
           return %upsampled, %column, %clamped, %maybe_too_long"#
    );
}

#[test]
fn indexing_with_every_position_vanishes() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0, s1]
           %r0 = iota i64 s0  %r1 = reshape [s0, 1] %r0  %row = broadcast [s0, s1] %r1
           %c0 = iota i64 s1  %c1 = reshape [1, s1] %c0  %column = broadcast [s0, s1] %c1
           %w0 = dim_value s1  %w1 = reshape [1, 1] %w0  %width = broadcast [s0, s1] %w1
           %z = literal i64[1, 1] {0}  %zero = broadcast [s0, s1] %z
           %is_negative = less %column, %zero
           %wrapped = add %column, %width
           %chosen = select %is_negative, %wrapped, %column
           %start = mul %row, %width
           %index = add %start, %chosen
           %flat = reshape [s0*s1] %x
           %y = gather axis=0 %flat, %index
           %causal = less_equal %column, %row
           return %y, %causal"#
    );
}

#[test]
fn a_repeated_matrix_is_shared() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : f32[s0, s1, 4]
           %w = literal f32[1, 4, 8] seed=1
           %stack = broadcast [s0, 4, 8] %w
           %y = matmul %x, %stack
           return %y"#
    );
}

#[test]
fn a_rule_that_follows_a_long_chain_does_not_exhaust_the_stack() {
    let links = (1..=3000).map(|link| format!("%{link} = concat axis=0 %{}, %y ", link - 1));
    let body = format!(
        r#"%0 = parameter "x" : f32[4]  %y = parameter "y" : f32[4] {}
           %first = slice axis=0 start=0 length=1 %3000
           return %first"#,
        links.collect::<String>()
    );
    assert!(count(&rewritten(&simplify, &body, 0.0), "concat") < 3000);
}

#[test]
fn counting_ones_and_assigning_everything_need_no_kernels() {
    snapshot!(
        simplify,
        r#"%x = parameter "x" : i64[s0]
        %one = literal i64[1] {1}
        %ones = broadcast [s0] %one
        %counts = scan sum %ones
        %all = iota i64 s0
        %assigned = scatter replace %x, %all, %counts
        %shifted = scatter replace %x, %counts, %all
        return %assigned, %shifted"#,
    );
}
