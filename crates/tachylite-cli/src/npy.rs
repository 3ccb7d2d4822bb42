//! NumPy's `.npy` files: a header that is a Python dictionary, then the elements. A `.npz`
//! file is a ZIP archive of them.
//!
//! Only the three entries that NumPy writes are looked for. A parser of Python literals would
//! recurse as deeply as a file tells it to.

use std::borrow::Cow;
use std::io::{Read, Seek};
use std::iter::repeat;
use std::ops::Range;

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

/// The most bytes that come before the text of a header.
const PREAMBLE_BYTES: usize = MAGIC.len() + 6;

/// Where the text of the header lies. Only structured arrays need more of it than version 1 allows.
fn header_text(file: &[u8]) -> Option<Range<usize>> {
    let (start, length) = match *file.strip_prefix(MAGIC)? {
        [1, _, low, high, ..] => (PREAMBLE_BYTES - 2, [low, high]),
        [2 | 3, _, low, high, 0, 0, ..] => (PREAMBLE_BYTES, [low, high]),
        _ => return None,
    };
    Some(start..start + usize::from(u16::from_le_bytes(length)))
}

impl<'a> Header<'a> {
    /// The header of a file, and the bytes after it.
    fn split(file: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let (header, data) =
            Self::parse(file).with_context(|| format!("not a valid .npy file: {}", fault(file)))?;
        ensure!(
            header.shape.len() <= MAX_RANK,
            "an array is limited to {MAX_RANK} axes"
        );
        Ok((header, data))
    }

    fn parse(file: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let place = header_text(file)?;
        let (data, text) = (file.get(place.end..)?, &file[place]);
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

    /// The type of the elements, and the bytes that each takes in the file.
    fn element(&self) -> Result<(DType, usize)> {
        let code = self.code;
        let kind = code.trim_start_matches(['<', '>', '|', '=']);
        if let Some((dtype, _)) = CODES.into_iter().find(|&(_, known)| known == kind) {
            return Ok((dtype, dtype.bytes_for(1)));
        }
        ensure!(
            !code.starts_with('['),
            "structured arrays are not supported"
        );
        let letters = kind
            .strip_prefix('U')
            .and_then(|letters| letters.parse::<usize>().ok());
        match letters.and_then(|letters| letters.checked_mul(LETTER_BYTES)) {
            Some(width @ 1..) => Ok((DType::String, width)),
            _ => bail!("elements of NumPy's type {code:?} are not supported"),
        }
    }

    /// The bytes that the elements take. Fails unless that is how many were `found`.
    fn check_length(&self, found: u64) -> Result<usize> {
        let (code, shape, (_, width)) = (self.code, &self.shape, self.element()?);
        let wanted = shape
            .iter()
            .try_fold(width, |bytes, &size| bytes.checked_mul(size));
        let wanted = wanted.with_context(|| format!("the shape {shape:?} is too large"))?;
        ensure!(
            wanted as u64 == found,
            "{code}{shape:?} takes {wanted} bytes, but the data has {found}"
        );
        Ok(wanted)
    }

    /// `data` in row-major order and little-endian. Its elements have `width` bytes, in units of
    /// `unit` bytes that are each swapped.
    fn arrange(&self, data: &'a [u8], width: usize, unit: usize) -> Result<Cow<'a, [u8]>> {
        let (shape, length) = (&self.shape, self.check_length(data.len() as u64)?);
        let is_big_endian = self.code.starts_with('>');
        if !self.columns_first && !is_big_endian {
            return Ok(Cow::Borrowed(data));
        }
        let mut bytes = Vec::new();
        reserve(&mut bytes, length)?;
        if self.columns_first {
            let offset = |position: usize| {
                let step = |(rest, offset), &size| (rest / size, offset * size + rest % size);
                shape.iter().rev().fold((position, 0), step).1 * width
            };
            bytes.extend((0..length / width).flat_map(|at| &data[offset(at)..][..width]));
        } else {
            bytes.extend(data);
        }
        if is_big_endian {
            bytes.chunks_mut(unit).for_each(<[u8]>::reverse);
        }
        Ok(Cow::Owned(bytes))
    }
}

fn reserve(bytes: &mut Vec<u8>, length: usize) -> Result<()> {
    let reserved = bytes.try_reserve_exact(length).ok();
    reserved.with_context(|| format!("too little memory for an array of {length} bytes"))
}

/// Why a file has no header that can be read.
fn fault(file: &[u8]) -> &'static str {
    match file.trim_ascii_start() {
        [] => "it is empty",
        [b'<', ..] => "it is an HTML or XML page",
        text if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`"
        }
        _ => "its header is missing, cut short or damaged",
    }
}

pub fn decode(file: &[u8]) -> Result<Tensor> {
    let (header, data) = Header::split(file)?;
    let ((dtype, width), shape) = (header.element()?, header.shape.as_slice());
    if dtype != DType::String {
        let bytes = header.arrange(data, width, width)?;
        return Ok(Tensor::from_bytes(dtype, shape, &bytes)?);
    }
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

/// A member that the archive says has `size` bytes. A small archive can inflate to any size, so the
/// header is read first, and then only what it calls for.
fn inflate(mut member: impl Read, size: u64) -> Result<Vec<u8>> {
    /// Enough of a file without a header to tell what it is instead.
    const SAMPLE_BYTES: usize = 256;
    let mut read_up_to = |length: usize, file: &mut Vec<u8>| {
        let missing = length.saturating_sub(file.len());
        member.by_ref().take(missing as u64).read_to_end(file)
    };
    let mut file = Vec::new();
    read_up_to(PREAMBLE_BYTES, &mut file)?;
    let header_end = header_text(&file).map_or(SAMPLE_BYTES, |text| text.end);
    read_up_to(header_end, &mut file)?;
    let (header, _) = Header::split(&file)?;
    let length = header.check_length(size.saturating_sub(header_end as u64))?;
    reserve(&mut file, length)?;
    read_up_to(header_end + length, &mut file)?;
    // Reaching the end is also what tests the checksum.
    ensure!(
        member.read(&mut [0])? == 0,
        "the data goes on after its {length} bytes"
    );
    Ok(file)
}

/// The arrays of a `.npz` file by name, in the order that they were written.
pub fn decode_archive(file: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(file).context("not a valid .npz file")?;
    let count = archive.len();
    let member = |index| {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let size = entry.size();
        let array = inflate(entry, size).and_then(|file| decode(&file));
        let array = array.with_context(|| format!("{name:?}"))?;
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
    fn a_member_is_inflated_no_further_than_its_header_calls_for() {
        for (length, stated, expected) in [
            (8, 1 << 40, "takes 8 bytes, but the data has 1099511627776"),
            (8, 8, "goes on after its 8 bytes"),
            (1_u64 << 62, 1 << 62, "too little memory for an array of"),
        ] {
            let header = file(1, "'|u1'", "False", &format!("({length},)"), &[]);
            let mut zeros = std::io::repeat(0).take(1000);
            let member = header.as_slice().chain(&mut zeros);
            let error = inflate(member, header.len() as u64 + stated).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
            assert!(zeros.limit() >= 1000 - 9);
        }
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
