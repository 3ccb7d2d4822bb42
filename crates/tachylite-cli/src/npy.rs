//! NumPy's `.npy` files. `npyz` handles the header; the elements are moved as bytes, whatever
//! their type.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use tachylite::{DType, Tensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for each type, less the mark of the byte order.
const CODES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::U8, "u1"),
    (DType::I16, "i2"),
    (DType::U16, "u2"),
    (DType::I32, "i4"),
    (DType::U32, "u4"),
    (DType::I64, "i8"),
    (DType::U64, "u8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

pub fn decode(mut file: &[u8]) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut file).context("not a valid .npy file")?;
    let npyz::DType::Plain(code) = header.dtype() else {
        bail!("structured arrays are not supported");
    };
    let name = code.to_string();
    let (dtype, _) = CODES
        .into_iter()
        .find(|(_, known)| name.get(1..) == Some(known))
        .with_context(|| format!("elements of NumPy's type {name:?} are not supported"))?;
    let shape = header.shape().iter().map(|&size| usize::try_from(size));
    let shape = shape.collect::<Result<Vec<_>, _>>()?;

    // This checks the length, which the reordering relies on.
    let stored = Tensor::from_bytes(dtype, shape.as_slice(), file)?;
    let swapped = code.endianness() == Endianness::Big;
    if stored.is_empty() || (header.order() == Order::C && !swapped) {
        return Ok(stored);
    }

    let width = dtype.bytes_for(1);
    let mut bytes = Vec::with_capacity(file.len());
    for position in 0..stored.len() {
        let (mut rest, mut offset) = (position, 0);
        for (&size, &stride) in shape.iter().zip(header.strides()).rev() {
            offset += rest % size * stride as usize;
            rest /= size;
        }
        bytes.extend(&file[offset * width..][..width]);
        if swapped {
            bytes[position * width..].reverse();
        }
    }
    Ok(Tensor::from_bytes(dtype, shape, &bytes)?)
}

pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let dtype = tensor.dtype();
    let (_, code) = CODES
        .into_iter()
        .find(|&(known, _)| known == dtype)
        .with_context(|| format!("NumPy has no type for {dtype}; use --output-format pb"))?;
    let order = if dtype.bits() > 8 { '<' } else { '|' };
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let mut file = WriteOptions::new_header_only()
        .dtype(npyz::DType::Plain(format!("{order}{code}").parse()?))
        .shape(&shape)
        .writer(io::Cursor::new(Vec::new()))
        .write_header_only()?;
    file.write_all(tensor.as_bytes())?;
    Ok(file.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(version: u8, code: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header =
            format!("{{'descr': {code}, 'fortran_order': {fortran}, 'shape': {shape}, }}   \n");
        let length = (header.len() as u32).to_le_bytes();
        let length = &length[..if version == 1 { 2 } else { 4 }];
        [MAGIC, &[version, 0], length, header.as_bytes(), data].concat()
    }

    #[test]
    fn reads_every_version() {
        for version in 1..=3 {
            let scalar = file(version, "'<f4'", "False", "()", &1.5_f32.to_le_bytes());
            assert_eq!(decode(&scalar).unwrap(), Tensor::scalar(1.5_f32));
        }
    }

    #[test]
    fn reads_fortran_order_and_big_endian() {
        let columns = file(
            1,
            "'|u1'",
            "True",
            "(2, 3, 2)",
            &[0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11],
        );
        let rows = Tensor::new([2, 3, 2], (0..12).collect::<Vec<u8>>()).unwrap();
        assert_eq!(decode(&columns).unwrap(), rows);

        let big = file(1, "'>i2'", "False", "(2,)", &[1, 2, 255, 254]);
        assert_eq!(decode(&big).unwrap(), Tensor::vector([0x0102_i16, -2]));

        let both = file(1, "'>u2'", "True", "(2, 2)", &[0, 1, 0, 3, 0, 2, 0, 4]);
        assert_eq!(
            decode(&both).unwrap(),
            Tensor::new([2, 2], [1_u16, 2, 3, 4]).unwrap()
        );
    }

    #[test]
    fn reads_what_it_writes() {
        for (dtype, _) in CODES {
            for shape in [&[][..], &[3], &[2, 0], &[2, 3]] {
                let length = dtype.bytes_for(shape.iter().product());
                let bytes: Vec<u8> = (0..length as u8).collect();
                let tensor = Tensor::from_bytes(dtype, shape, &bytes).unwrap();
                assert_eq!(decode(&encode(&tensor).unwrap()).unwrap(), tensor);
            }
        }
    }

    #[test]
    fn says_what_is_wrong() {
        let huge = "(4294967296, 4294967296)";
        for (bytes, expected) in [
            (
                file(1, "'<f4'", "True", "(2, 2)", &[0; 15]),
                "takes 16 bytes",
            ),
            (file(1, "'<f4'", "False", huge, &[]), "but the data has 0"),
            (
                file(1, "'<c8'", "False", "(1,)", &[0; 8]),
                "\"<c8\" are not supported",
            ),
            (
                file(1, "[('a', '<f4')]", "False", "()", &[0; 4]),
                "structured",
            ),
            (
                file(9, "'<f4'", "False", "()", &[0; 4]),
                "not a valid .npy file",
            ),
            (MAGIC.to_vec(), "not a valid .npy file"),
        ] {
            let message = format!("{:#}", decode(&bytes).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
