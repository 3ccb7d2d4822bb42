//! The public helpers that compare tensors.

use tachylite::Tensor;
use tachylite::compare::{Tolerance, deviation, ordered, unordered};

const LOOSE: Tolerance = Tolerance::new(0.5, 1e30);

fn floats<const N: usize>(elements: [f32; N]) -> Tensor {
    Tensor::vector(elements)
}

#[test]
fn the_first_wrong_element_is_named() {
    let actual = Tensor::new([2, 3], [0.0_f32, 100.05, -0.0, 3.0, 5.0, 9.0]).unwrap();
    let expected = Tensor::new([2, 3], [1e-6_f32, 100.0, 0.0, 3.0, 4.0, 5.0]).unwrap();
    let mismatch = ordered(&actual, &expected, Tolerance::new(1e-3, 1e-5)).unwrap_err();
    assert_eq!(mismatch.index(), Some(4));
    assert_eq!(mismatch.to_string(), "element [1, 1] is 5.0, expected 4.0");
    let index = |tolerance| ordered(&actual, &expected, tolerance).unwrap_err().index();
    assert_eq!(index(Tolerance::new(1e-3, 0.0)), Some(0));
    assert_eq!(index(Tolerance::new(0.0, 1e-5)), Some(1));
}

#[test]
fn types_and_shapes_must_be_equal() {
    let mismatch = ordered(&floats([1.0]), &Tensor::scalar(1.0_f32), LOOSE).unwrap_err();
    assert_eq!(mismatch.index(), None);
    assert_eq!(mismatch.to_string(), "the type is f32[1], expected f32[]");
    assert!(unordered(&floats([1.0]), &Tensor::vector([1.0_f64]), LOOSE).is_err());
    assert!(deviation(&floats([1.0]), &floats([1.0, 1.0])).is_err());
}

#[test]
fn no_tolerance_covers_what_is_not_finite() {
    let specials = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0];
    for (row, actual) in specials.into_iter().enumerate() {
        for (column, expected) in specials.into_iter().enumerate() {
            let (actual, expected) = (floats([0.0, actual]), floats([-0.0, expected]));
            assert_eq!(ordered(&actual, &expected, LOOSE).is_ok(), row == column);
            assert_eq!(unordered(&actual, &expected, LOOSE).is_ok(), row == column);
            assert_eq!(deviation(&actual, &expected).is_ok(), row == column);
        }
    }
}

#[test]
fn integers_and_strings_are_exact() {
    let (large, next) = (
        Tensor::scalar(1_u64 << 60),
        Tensor::scalar((1_u64 << 60) + 1),
    );
    assert!(ordered(&large, &next, LOOSE).is_err());
    assert!(deviation(&large, &next).is_err());
    let words = |words: [&str; 2]| Tensor::from_strings([2], words).unwrap();
    let mismatch = ordered(&words(["a", "b"]), &words(["b", "a"]), LOOSE).unwrap_err();
    assert_eq!(mismatch.to_string(), r#"element [0] is "a", expected "b""#);
    unordered(&words(["a", "b"]), &words(["b", "a"]), LOOSE).unwrap();
}

#[test]
fn multisets_ignore_order_but_not_counts() {
    let expected = floats([1.0, 2.0, 2.0, f32::NAN]);
    let shuffled = floats([2.0, -f32::NAN, 1.001, 2.0]);
    unordered(&shuffled, &expected, Tolerance::new(0.0, 0.01)).unwrap();
    let recounted = floats([2.0, f32::NAN, 1.0, 1.0]);
    let mismatch = unordered(&recounted, &expected, Tolerance::EXACT).unwrap_err();
    assert_eq!(
        mismatch.to_string(),
        "element [3] is 1.0, where sorted order expects 2.0"
    );
}

#[test]
fn deviations_are_relative() {
    let found = deviation(
        &floats([6.0, -8.0, 3.0, -4.0]),
        &floats([6.0, -8.0, 0.0, 0.0]),
    )
    .unwrap();
    assert_eq!((found.largest, found.rms, found.norm), (0.5, 0.3125, 0.5));
    assert_eq!(deviation(&floats([]), &floats([])).unwrap().rms, 0.0);
    assert_eq!(
        deviation(&floats([1e-9]), &floats([0.0])).unwrap().largest,
        f64::INFINITY
    );
}
