//! Any bytes as a `.npy`, `.npz` or `.pb` file: it is refused, or it can be written and read again.

#![no_main]

// The command's reader needs only the tensors of the facade, and those are the IR's.
extern crate tachylite_ir as tachylite;

#[path = "../../../../crates/tachylite-cli/src/npy.rs"]
mod npy;

use std::io::Cursor;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tachylite::{DType, Tensor};
use tachylite_fuzz::{accepted, protobuf};
use tachylite_onnx::{Container, decode_value, encode_value};

fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
    protobuf::mutate(buffer, length, most, seed, fuzzer_mutate)
});

fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(npy::ARCHIVE_MAGIC) {
        let arrays = npy::decode_archive(Cursor::new(bytes)).unwrap_or_default();
        arrays.iter().for_each(|(_, array)| assert_survives(array));
    } else if bytes.starts_with(npy::MAGIC) {
        npy::decode(bytes).iter().for_each(assert_survives);
    } else {
        let map = Container::Map(DType::I64);
        let containers = [Container::Sequence, Container::Optional, map];
        for container in containers.map(Some).into_iter().chain([None]) {
            if let Some(value) = accepted(decode_value(bytes.to_vec(), container)) {
                let again = decode_value(encode_value("", &value), container);
                assert_eq!(again.expect("what was written can be read"), value);
            }
        }
    }
});

fn assert_survives(array: &Tensor) {
    let again = npy::encode(array).and_then(|file| npy::decode(&file));
    assert_eq!(again.expect("what was written can be read"), *array);
}
