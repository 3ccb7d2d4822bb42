use super::*;

fn symbol(number: u32) -> Dim {
    Symbol(number).into()
}

#[test]
fn equal_polynomials_are_written_alike() {
    let (x, y) = (symbol(0), symbol(1));
    assert_eq!((&x + &y) * (&x - &y), &x * &x - &y * &y);
    assert_eq!(&x + 3 - &x, 3);
    assert_eq!((&y * &x * 2 - &y + 1).to_string(), "2*s0*s1 - s1 + 1");
}

#[test]
fn exact_division_finds_polynomial_factors() {
    let (height, width) = (symbol(0).div_floor(2) + 1, symbol(1) + 3);
    let count = &height * &width * 64;
    assert_eq!(count.div_exact(&(&height * 8)), Some(&width * 8));
    assert_eq!(count.div_exact(&symbol(1)), None);
    assert_eq!(count.div_exact(&Dim::ZERO), None);
}

#[test]
fn chained_halving_stays_one_quotient() {
    let halved = (0..5).fold(symbol(0), |size, _| size.div_ceil(2));
    assert_eq!(halved.to_string(), "div(s0 + 31, 32)");
}

/// A random expression, and its value computed without any simplification.
fn random_dim(random: &mut fastrand::Rng, sizes: &Sizes, depth: u32) -> (Dim, i64) {
    if depth == 0 {
        let (number, constant) = (random.u32(..3), random.i64(-6..=6));
        return match random.bool() {
            true => (symbol(number), sizes.0[number as usize]),
            false => (constant.into(), constant),
        };
    }
    let (left, left_value) = random_dim(random, sizes, depth - 1);
    let (right, right_value) = random_dim(random, sizes, depth - 1);
    let floor = |divisor: i64| (left_value as f64 / divisor as f64).floor() as i64;
    let divisor = random.i64(1..=6);
    match random.u32(..8) {
        0 => (left - right, left_value - right_value),
        1 => (left * right, left_value * right_value),
        2 => (left.minimum(right), left_value.min(right_value)),
        3 => (left.maximum(right), left_value.max(right_value)),
        4 | 5 => (left.div_floor(divisor), floor(divisor)),
        6 if right_value != 0 => (left.div_floor(right), floor(right_value)),
        _ => (left + right, left_value + right_value),
    }
}

#[test]
fn simplification_and_substitution_keep_the_value() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let sizes = Sizes((0..3).map(|_| random.i64(0..12)).collect());
        let (dim, value) = random_dim(&mut random, &sizes, 4);
        assert_eq!(dim.evaluate(&sizes).unwrap(), value, "{dim} at {sizes:?}");
        let pinned = dim.substitute(&|symbol| Some(sizes.0[symbol.0 as usize].into()));
        assert_eq!(pinned, value, "{dim} at {sizes:?}");
    }
}

#[test]
fn a_missing_size_is_an_error() {
    let error = symbol(1).evaluate(&Sizes(vec![4])).unwrap_err();
    assert_eq!(error.to_string(), "no input gives the size s1");
}
