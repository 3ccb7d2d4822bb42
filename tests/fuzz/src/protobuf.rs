//! Mutating a protobuf message so that it still decodes.
//!
//! Nearly every change of length that a plain fuzzer makes breaks the lengths around it, and then
//! only the decoder is tested. This changes one field, at any depth, and writes the lengths anew.

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};

/// Numbers at which arithmetic on sizes, axes and indices tends to go wrong.
pub const EDGES: [i64; 16] = [
    0,
    1,
    2,
    3,
    4,
    7,
    -1,
    -2,
    -3,
    65,
    1 << 24,
    1 << 31,
    1 << 45,
    -(1 << 45),
    i64::MAX,
    i64::MIN,
];

#[derive(Clone)]
enum Payload {
    Number(u64),
    Fixed(Vec<u8>),
    Delimited(Vec<u8>),
}

#[derive(Clone)]
struct Field {
    key: u64,
    payload: Payload,
}

fn decode(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok().filter(|key| key >> 3 > 0)?;
        let payload = match key & 7 {
            0 => Payload::Number(decode_varint(&mut bytes).ok()?),
            1 => Payload::Fixed(bytes.split_off(..8)?.to_vec()),
            5 => Payload::Fixed(bytes.split_off(..4)?.to_vec()),
            2 => {
                let length = decode_varint(&mut bytes).ok()? as usize;
                Payload::Delimited(bytes.split_off(..length)?.to_vec())
            }
            _ => return None,
        };
        fields.push(Field { key, payload });
    }
    Some(fields).filter(|fields| !fields.is_empty())
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Field { key, payload } in fields {
        encode_varint(*key, &mut bytes);
        match payload {
            Payload::Number(number) => encode_varint(*number, &mut bytes),
            Payload::Fixed(fixed) => bytes.extend(fixed),
            Payload::Delimited(inner) => {
                encode_varint(inner.len() as u64, &mut bytes);
                bytes.extend(inner);
            }
        }
    }
    bytes
}

/// libFuzzer's own mutator: it takes a buffer, its length and the most that it may grow to, and
/// gives the new length.
pub type Mutator = fn(&mut [u8], usize, usize) -> usize;

/// A [`Mutator`] that is aware of messages, and leaves all else to `plain`.
pub fn mutate(buffer: &mut [u8], length: usize, most: usize, seed: u32, plain: Mutator) -> usize {
    let changed = mutated(&buffer[..length], &mut Rng::with_seed(seed.into()), plain);
    if changed.len() > most {
        return plain(buffer, length, most);
    }
    buffer[..changed.len()].copy_from_slice(&changed);
    changed.len()
}

fn mutated(bytes: &[u8], random: &mut Rng, plain: Mutator) -> Vec<u8> {
    let Some(mut fields) = decode(bytes).filter(|_| random.u8(..32) > 0) else {
        return mutated_leaf(bytes, random, plain);
    };
    // Of two fields the longer, since it has more in it to change.
    let candidates = [random.usize(..fields.len()), random.usize(..fields.len())];
    let size = |&position: &usize| encode(&fields[position..=position]).len();
    let position = (candidates.into_iter().max_by_key(size)).unwrap_or_default();
    match (random.u8(..16), &mut fields[position].payload) {
        (0, _) => drop(fields.remove(position)),
        (1, _) => fields.insert(random.usize(..fields.len()), fields[position].clone()),
        (..10, Payload::Number(number)) => *number = edge(random) as u64,
        (_, Payload::Number(number)) => *number = random.u64(..30),
        (_, Payload::Fixed(fixed)) => {
            let numbers = [0.0, -1.0, 0.5, 1e30, 1e-30, f32::NAN, f32::INFINITY];
            fixed[..4].copy_from_slice(&numbers[random.usize(..numbers.len())].to_le_bytes());
        }
        (_, Payload::Delimited(inner)) => *inner = mutated(inner, random, plain),
    }
    encode(&fields)
}

fn mutated_leaf(bytes: &[u8], random: &mut Rng, plain: Mutator) -> Vec<u8> {
    const GROWTH: usize = 16;
    let mut changed = bytes.to_vec();
    if let (integers @ [_, ..], []) = changed.as_chunks_mut::<8>()
        && random.bool()
    {
        integers[random.usize(..integers.len())] = edge(random).to_le_bytes();
        return changed;
    }
    changed.resize(bytes.len() + GROWTH, 0);
    let length = plain(&mut changed, bytes.len(), bytes.len() + GROWTH);
    changed.truncate(length);
    changed
}

fn edge(random: &mut Rng) -> i64 {
    EDGES[random.usize(..EDGES.len())]
}
