//! The order of the crate's layers.

use std::fs;
use std::path::Path;

const TOP_DOWN: [&str; 7] = [
    "plan",
    "kernels",
    "weights",
    "elements",
    "microkernels",
    "simd",
    "base",
];

fn assert_uses_only(path: &Path, layers: &[&str]) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| assert_uses_only(&entry.unwrap().path(), layers));
    }
    let text = fs::read_to_string(path).unwrap();
    for line in text.lines().filter(|line| !line.trim().starts_with("//")) {
        for path_in_crate in line.split("crate::").skip(1) {
            let is_allowed = layers.iter().any(|layer| path_in_crate.starts_with(layer));
            assert!(is_allowed, "{} reaches up: {line}", path.display());
        }
    }
}

#[test]
fn each_layer_uses_only_those_beneath_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (depth, layer) in TOP_DOWN.iter().enumerate() {
        assert_uses_only(&source.join(layer), &TOP_DOWN[depth..]);
    }
}
