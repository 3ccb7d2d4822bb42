//! MurmurHash3, in its 32-bit form, with which scikit-learn hashes features.

use std::sync::Arc;

use tachylite_ir::{DType, HostKernel, Tensor, host_function};

fn hash(bytes: &[u8], seed: u32) -> u32 {
    let scrambled = |word: u32| {
        let rotated = word.wrapping_mul(0xcc9e_2d51).rotate_left(15);
        rotated.wrapping_mul(0x1b87_3593)
    };
    let (words, rest) = bytes.as_chunks();
    let mut state = words.iter().fold(seed, |state, &word| {
        let rotated = (state ^ scrambled(u32::from_le_bytes(word))).rotate_left(13);
        rotated.wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    let last = (rest.iter().rev()).fold(0, |word, &byte| word << 8 | u32::from(byte));
    state ^= scrambled(last) ^ bytes.len() as u32;
    state = (state ^ state >> 16).wrapping_mul(0x85eb_ca6b);
    state = (state ^ state >> 13).wrapping_mul(0xc2b2_ae35);
    state ^ state >> 16
}

/// Hashes each string's UTF-8, or each number's bytes, to a `u32` or an `i32`.
pub fn murmur_hash(seed: u32, dtype: DType) -> Arc<dyn HostKernel> {
    host_function("murmur_hash", move |inputs, context| {
        let keys = &inputs[0];
        let hashed = |bytes: &[u8]| hash(bytes, seed).to_le_bytes();
        let hashes: Vec<_> = match keys.dtype() {
            DType::String => keys.strings()?.map(str::as_bytes).map(hashed).collect(),
            own => Vec::from_iter(keys.as_bytes().chunks(own.bytes_for(1)).map(hashed)),
        };
        let hashes = Tensor::from_bytes(dtype, context.shape(0), hashes.as_flattened())?;
        Ok(vec![hashes])
    })
}
