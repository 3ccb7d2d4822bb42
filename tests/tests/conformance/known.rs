//! The lists of node tests that fail, or that fall back to another target.
//!
//! A line that starts with `#` gives the reason for the names below it. A `?` after a name says that it
//! depends on the device.

use std::collections::BTreeMap;

use crate::Outcome;

/// For each name, whether what the list says holds on every device.
type List = BTreeMap<&'static str, bool>;

fn parse(text: &'static str) -> List {
    let mut groups = text.split_terminator("\n\n");
    assert!(
        groups.all(|group| group.starts_with("# ")),
        "a listed test has no reason"
    );
    let names = text
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    names
        .map(|name| (name.trim_end_matches('?'), !name.ends_with('?')))
        .collect()
}

/// The lists of one target.
pub struct Known {
    failures: List,
    fallbacks: List,
}

impl Known {
    fn new(failures: &'static str, fallbacks: &'static str) -> Self {
        Self {
            failures: parse(failures),
            fallbacks: parse(fallbacks),
        }
    }

    pub fn on_reference() -> Self {
        Self::new(include_str!("known_failures/ref.txt"), "")
    }

    pub fn on_cpu() -> Self {
        Self::new(include_str!("known_failures/cpu.txt"), "")
    }

    pub fn on_gpu() -> Self {
        Self::new(
            include_str!("known_failures/gpu.txt"),
            include_str!("known_fallbacks/gpu.txt"),
        )
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.failures.keys().chain(self.fallbacks.keys()).copied()
    }

    /// How an outcome differs from what the lists say of the test.
    pub fn surprise(&self, name: &str, outcome: &Outcome) -> Option<String> {
        match (outcome, self.failures.get(name), self.fallbacks.get(name)) {
            (Outcome::Failed(cause), None, _) => Some(format!("fails: {cause}")),
            (Outcome::Failed(_), Some(_), _) => None,
            (_, Some(true), _) => Some("is listed as a failure, but passes".to_owned()),
            (Outcome::PassedWithFallback(work), _, None) => Some(format!("falls back: {work}")),
            (Outcome::Passed, _, Some(true)) => {
                Some("is listed, but no longer falls back".to_owned())
            }
            _ => None,
        }
    }
}

#[test]
fn an_outcome_must_be_what_the_lists_say() {
    let known = Known::new(
        "# A reason.\nfails\nmay_fail?\n",
        "# Another.\nfalls_back\n",
    );
    let outcomes = [
        Outcome::Passed,
        Outcome::PassedWithFallback(String::new()),
        Outcome::Failed(String::new()),
    ];
    let accepted = |name| {
        outcomes
            .each_ref()
            .map(|outcome| known.surprise(name, outcome).is_none())
    };
    assert_eq!(accepted("unlisted"), [true, false, false]);
    assert_eq!(accepted("falls_back"), [false, true, false]);
    assert_eq!(accepted("fails"), [false, false, true]);
    assert_eq!(accepted("may_fail"), [true, false, true]);
}
