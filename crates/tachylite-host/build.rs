//! Hashes this crate's source, on which saved plans are keyed.

fn main() -> std::io::Result<()> {
    tachylite_fingerprint::emit()
}
