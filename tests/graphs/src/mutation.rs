//! Mutating the text of a random program, to test the parser and the verifier.

use fastrand::Rng;

/// Numbers that keep a program small enough to run.
pub const SMALL: &[&str] = &[
    "0", "1", "2", "3", "5", "-1", "-3", "s0", "s1", "s0 - 3", "s2",
];

/// Numbers at which arithmetic on sizes overflows.
pub const HUGE: &[&str] = &[
    "4294967296",
    "281474976710656",
    "4611686018427387904",
    "9223372036854775807",
    "-9223372036854775807",
    "18446744073709551615",
    "4611686018427387904*s0",
    "div(s0, 0)",
];

/// The text of a program without its origins and stated types, which would refuse most changes,
/// and with a few words changed: into one of `numbers`, or into another word of the same kind.
pub fn mutate(text: &str, seed: u64, numbers: &[&str]) -> String {
    let mut random = Rng::with_seed(seed);
    let mut words = Vec::new();
    // The elements of literals would take most of the changes.
    let mut is_open = Vec::new();
    for line in text.lines() {
        let line = line.split(" from ").next().unwrap_or(line);
        let has_own_type = line.contains("= parameter");
        let line = (line.split(" : ").next().filter(|_| !has_own_type)).unwrap_or(line);
        let mut is_element = false;
        for piece in line.split_inclusive([' ', ',', '[', ']', '=', ':', '*', '(', ')']) {
            let word = piece.trim_end_matches([' ', ',', '[', ']', '=', ':', '*', '(', ')']);
            is_element |= word.starts_with('{');
            words.extend([word, &piece[word.len()..]]);
            is_open.extend([!word.is_empty() && !is_element, false]);
        }
        words.push("\n");
        is_open.push(false);
    }
    let open: Vec<_> = (0..words.len()).filter(|&at| is_open[at]).collect();
    let kind = |word: &str| (word.parse::<i64>().is_ok(), word.starts_with('%'));
    for _ in 0..random.usize(1..3) {
        let mut draw = || open[random.usize(..open.len())];
        let (first, second) = (draw(), draw());
        let place = if kind(words[first]).0 { first } else { second };
        let mut others = std::iter::repeat_with(draw).take(100).map(|at| words[at]);
        let alike = others.find(|word| kind(word) == kind(words[place]));
        words[place] = match kind(words[place]).0 {
            true => numbers[random.usize(..numbers.len())],
            false => alike.unwrap_or_default(),
        };
    }
    words.concat()
}
