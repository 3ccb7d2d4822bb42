//! NumPy's `.npy` files: a header that is a Python dictionary, then the elements. A `.npz`
//! file is a ZIP archive of them.
//!
//! Only the three entries that NumPy writes are looked for. A parser of Python literals would
//! recurse as deeply as a file tells it to.

use std::borrow::Cow;
use std::io::{Read, Seek};
use std::iter::repeat;

use anyhow::{Context, Result, bail, ensure};
use tachylite::{DType, Tensor};
use zip::ZipArchive;

pub const MAGIC: &[u8] = b"\x93NUMPY";
pub const ARCHIVE_MAGIC: &[u8] = b"PK";

/// As in NumPy. Reordering an array takes time for each axis of each element.
const MAX_RANK: usize = 64;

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

/// A string is stored as UTF-32, padded with zeros to the length of the longest.
const LETTER_BYTES: usize = 4;

struct Header<'a> {
    /// The byte order, the kind and the size, as in `<f4`.
    code: &'a str,
    columns_first: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    /// The header of a file, and the bytes after it.
    fn split(file: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (length, rest) = match file.strip_prefix(MAGIC)? {
            [1, _, low, high, rest @ ..] => (u16::from_le_bytes([*low, *high]).into(), rest),
            [2 | 3, _, rest @ ..] => {
                let (length, rest) = rest.split_first_chunk()?;
                (u32::from_le_bytes(*length) as usize, rest)
            }
            _ => return None,
        };
        let (text, data) = rest.split_at_checked(length)?;
        let text = str::from_utf8(text).ok()?;
        let entry = |key: &str| {
            let (_, rest) = text.rsplit_once(key)?;
            Some(rest.get(1..)?.trim_start().strip_prefix(':')?.trim_start())
        };

        let code = entry("descr")?.split(',').next()?;
        let (sizes, _) = entry("shape")?.strip_prefix('(')?.split_once(')')?;
        let sizes = sizes.trim_end().split_terminator(',');
        // Python 2 marked long integers.
        let shape = sizes.map(|size| size.trim().trim_end_matches('L').parse().ok());
        let header = Self {
            code: code
                .trim_matches(|letter: char| "'\"}".contains(letter) || letter.is_whitespace()),
            columns_first: entry("fortran_order")?.starts_with("True"),
            shape: shape.collect::<Option<_>>()?,
        };
        Some((header, data))
    }

    /// `data` in row-major order and little-endian. Its elements have `width` bytes, in words of
    /// `word` bytes.
    fn arrange(&self, data: &'a [u8], width: usize, word: usize) -> Result<Cow<'a, [u8]>> {
        let (code, shape, found) = (self.code, &self.shape, data.len());
        let wanted = shape
            .iter()
            .try_fold(width, |bytes, &size| bytes.checked_mul(size));
        let wanted = wanted.with_context(|| format!("the shape {shape:?} is too large"))?;
        ensure!(
            wanted == found,
            "{code}{shape:?} takes {wanted} bytes, but the data has {found}"
        );

        let mut bytes = Cow::Borrowed(data);
        if self.columns_first && found > 0 {
            let offset = |position: usize| {
                let step = |(rest, offset), &size| (rest / size, offset * size + rest % size);
                shape.iter().rev().fold((position, 0), step).1 * width
            };
            let elements = (0..found / width).flat_map(|at| &data[offset(at)..][..width]);
            bytes = elements.copied().collect();
        }
        if code.starts_with('>') {
            bytes.to_mut().chunks_mut(word).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }
}

/// Why a file has no header that can be read.
fn fault(file: &[u8]) -> &'static str {
    match file.trim_ascii_start() {
        [] => "it is empty",
        [b'<', ..] => "it is an HTML or XML page",
        text if text.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer",
        _ => "its header is missing, cut short or damaged",
    }
}

pub fn decode(file: &[u8]) -> Result<Tensor> {
    let (header, data) =
        Header::split(file).with_context(|| format!("not a valid .npy file: {}", fault(file)))?;
    let (code, shape) = (header.code, header.shape.as_slice());
    ensure!(
        shape.len() <= MAX_RANK,
        "an array is limited to {MAX_RANK} axes"
    );
    let kind = code.trim_start_matches(['<', '>', '|', '=']);
    if let Some((dtype, _)) = CODES.into_iter().find(|&(_, known)| known == kind) {
        let width = dtype.bytes_for(1);
        return Ok(Tensor::from_bytes(
            dtype,
            shape,
            &header.arrange(data, width, width)?,
        )?);
    }
    ensure!(
        !code.starts_with('['),
        "structured arrays are not supported"
    );
    let letters = kind
        .strip_prefix('U')
        .and_then(|letters| letters.parse::<usize>().ok());
    let Some(width @ 1..) = letters.and_then(|letters| letters.checked_mul(LETTER_BYTES)) else {
        bail!("elements of NumPy's type {code:?} are not supported");
    };
    let string = |element: &[u8]| {
        let (letters, _) = element.as_chunks::<LETTER_BYTES>();
        let letters = letters
            .iter()
            .map(|&letter| char::from_u32(u32::from_le_bytes(letter)));
        Some(
            letters
                .collect::<Option<String>>()?
                .trim_end_matches('\0')
                .to_owned(),
        )
    };
    let bytes = header.arrange(data, width, LETTER_BYTES)?;
    let strings: Option<Vec<String>> = bytes.chunks(width).map(string).collect();
    Ok(Tensor::from_strings(
        shape,
        strings.context("a string is not valid Unicode")?,
    )?)
}

/// The arrays of a `.npz` file by name, in the order that they were written.
pub fn decode_archive(file: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(file).context("not a valid .npz file")?;
    let count = archive.len();
    let member = |index| {
        let mut entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let (place, mut bytes) = (|| format!("{name:?}"), Vec::new());
        entry.read_to_end(&mut bytes).with_context(place)?;
        let array = decode(&bytes).with_context(place)?;
        Ok((name.strip_suffix(".npy").unwrap_or(&name).to_owned(), array))
    };
    (0..count).map(member).collect()
}

pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let dtype = tensor.dtype();
    if let Ok(strings) = tensor.to_strings() {
        let longest = strings
            .iter()
            .map(|text| text.chars().count())
            .fold(1, usize::max);
        let padded = strings
            .iter()
            .flat_map(|text| text.chars().chain(repeat('\0')).take(longest));
        let data: Vec<u8> = padded
            .flat_map(|letter| u32::from(letter).to_le_bytes())
            .collect();
        return assemble(&format!("<U{longest}"), tensor.shape(), &data);
    }
    let (_, code) = CODES
        .into_iter()
        .find(|&(known, _)| known == dtype)
        .with_context(|| format!("NumPy has no type for {dtype}; use --output-format pb"))?;
    let order = if dtype.bits() > 8 { '<' } else { '|' };
    assemble(&format!("{order}{code}"), tensor.shape(), tensor.as_bytes())
}

/// A file of version 1.
fn assemble(code: &str, shape: &[usize], data: &[u8]) -> Result<Vec<u8>> {
    /// The format wants the data at a multiple of this, so that it can be mapped into memory.
    const ALIGNMENT: usize = 64;
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let entries = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let before = MAGIC.len() + 4;
    let width = (before + entries.len() + 1).next_multiple_of(ALIGNMENT) - before - 1;
    let header = format!("{entries:width$}\n");
    let length = u16::try_from(header.len())?.to_le_bytes();
    Ok([MAGIC, &[1, 0], &length, header.as_bytes(), data].concat())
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
    fn reads_and_writes_strings() {
        let strings = Tensor::from_strings([2], ["é", "ab"]).unwrap();
        let data = [0, 0, 0, 0xe9, 0, 0, 0, 0, 0, 0, 0, b'a', 0, 0, 0, b'b'];
        assert_eq!(
            decode(&file(1, "'>U2'", "False", "(2,)", &data)).unwrap(),
            strings
        );
        assert_eq!(decode(&encode(&strings).unwrap()).unwrap(), strings);
    }

    #[test]
    fn no_damage_makes_it_panic() {
        let whole = file(1, "'>U1'", "True", "(2, 3)", &[0; 24]);
        for position in 0..whole.len() {
            assert!(decode(&whole[..position]).is_err());
            for byte in 0..=u8::MAX {
                let mut damaged = whole.clone();
                damaged[position] = byte;
                assert!(decode(&damaged).map_or(true, |tensor| tensor.len() <= 24));
            }
        }
    }

    #[test]
    fn says_what_is_wrong() {
        let huge = "(4294967296, 4294967296)";
        let deep = format!("({})", "1,".repeat(65));
        for (bytes, expected) in [
            (
                file(1, "'<f4'", "True", "(2, 2)", &[0; 15]),
                "takes 16 bytes",
            ),
            (file(1, "'<f4'", "False", huge, &[]), "too large"),
            (file(1, "'|u1'", "True", &deep, &[0]), "limited to 64 axes"),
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
            (MAGIC.to_vec(), "cut short"),
            (Vec::new(), "is empty"),
            (b"version https://git-lfs.github.com".to_vec(), "Git LFS"),
        ] {
            let message = format!("{:#}", decode(&bytes).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
