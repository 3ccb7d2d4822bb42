//! The bytes of a saved model: a header, blobs, and the manifest that refers to them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use tachylite_ir::{Result, ensure, release_pages};

use crate::atomic_file::AtomicFile;

/// The first byte is not text, and the last two are changed by a transfer as text.
const MAGIC: &[u8; 8] = b"\x89TACHY\r\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 36;

/// A cache line, which is more than any element needs.
const ALIGNMENT: usize = 64;

/// Mapped pages are let go after so many bytes, so that going through a file does not make it all
/// resident.
pub(crate) const PIECE_BYTES: usize = 8 << 20;

/// The start and the length of some bytes of the file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Span(usize, usize);

/// Whether the bytes start as a saved model does, however few they are.
pub(crate) fn is_saved(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().zip(MAGIC).all(|(byte, magic)| byte == magic)
}

/// The blobs of a file that is yet to be written.
#[derive(Clone, Default)]
pub(crate) struct Writer {
    /// Each with its offset in the file, by its address in memory.
    blobs: BTreeMap<(usize, usize), (usize, Bytes)>,
    end: usize,
}

impl Writer {
    /// Where the bytes will be. Those that are a part of an earlier blob take no more room.
    pub fn add(&mut self, bytes: Bytes) -> Span {
        let (address, length) = (bytes.as_ptr().addr(), bytes.len());
        let nearest = self.blobs.range(..=(address, usize::MAX)).next_back();
        if let Some((&(start, held), (offset, _))) = nearest
            && address + length <= start + held
        {
            return Span(offset + (address - start), length);
        }
        let offset = self.len().next_multiple_of(ALIGNMENT);
        self.blobs.insert((address, length), (offset, bytes));
        self.end = offset + length;
        Span(offset, length)
    }

    /// The bytes of the file so far.
    pub fn len(&self) -> usize {
        self.end.max(HEADER_BYTES)
    }

    /// Writes a new file beside `path`, and renames it once it is whole and on the disk.
    pub fn finish(&self, manifest: &[u8], path: &Path) -> Result<()> {
        AtomicFile::fill(path, |file| self.write(manifest, file))?.commit()
    }

    fn write(&self, manifest: &[u8], file: &mut File) -> io::Result<()> {
        let mut blobs = Vec::from_iter(self.blobs.values().map(|(at, blob)| (*at, &blob[..])));
        blobs.sort_by_key(|&(offset, blob)| (offset, blob.len()));
        blobs.push((self.len(), manifest));

        let mut out = BufWriter::new(file);
        out.write_all(&[0; HEADER_BYTES])?;
        let (mut checksum, mut length) = (Hasher::new(), HEADER_BYTES);
        for (offset, blob) in blobs {
            let padding = &[0; ALIGNMENT][..offset - length];
            for piece in [padding].into_iter().chain(blob.chunks(PIECE_BYTES)) {
                checksum.update(piece);
                out.write_all(piece)?;
                release_pages(piece);
            }
            length = offset + blob.len();
        }

        let mut header = MAGIC.to_vec();
        header.put_u32_le(VERSION);
        header.put_u32_le(checksum.finalize());
        header.put_u64_le(length as u64);
        header.put_u64_le(self.len() as u64);
        header.put_u32_le(crc32fast::hash(&header));
        out.rewind()?;
        out.write_all(&header)?;
        out.flush()
    }
}

/// A file that has passed its checks.
#[derive(Clone)]
pub(crate) struct Reader {
    file: Bytes,
    manifest_start: usize,
}

impl Reader {
    pub fn new(file: Bytes) -> Result<Self> {
        let actual = file.len() as u64;
        ensure!(actual > 0, InvalidModel, "the saved model is empty");
        ensure!(is_saved(&file), InvalidModel, "not a saved model");
        ensure!(
            file.len() >= HEADER_BYTES,
            InvalidModel,
            "the saved model is cut short: it has only {actual} bytes"
        );
        let (header, body) = file.split_at(HEADER_BYTES);
        let mut fields = &header[MAGIC.len()..];
        let (version, checksum) = (fields.get_u32_le(), fields.get_u32_le());
        let (length, manifest_start) = (fields.get_u64_le(), fields.get_u64_le());
        ensure!(
            crc32fast::hash(&header[..HEADER_BYTES - fields.len()]) == fields.get_u32_le(),
            InvalidModel,
            "the saved model is corrupt: its header fails its checksum"
        );
        ensure!(
            version <= VERSION,
            Unsupported,
            "the saved model needs a newer Tachylite: its format has version {version}, and this \
             release reads up to {VERSION}"
        );
        ensure!(
            actual >= length,
            InvalidModel,
            "the saved model is cut short: it has {actual} of its {length} bytes"
        );
        ensure!(
            actual == length && manifest_start <= length,
            InvalidModel,
            "the saved model is corrupt: it has {actual} bytes, and should have {length}"
        );
        let mut hasher = Hasher::new();
        for piece in body.chunks(PIECE_BYTES) {
            hasher.update(piece);
            release_pages(piece);
        }
        ensure!(
            hasher.finalize() == checksum,
            InvalidModel,
            "the saved model is corrupt: its contents fail their checksum"
        );
        Ok(Self {
            file,
            manifest_start: manifest_start as usize,
        })
    }

    pub fn manifest(&self) -> &[u8] {
        &self.file[self.manifest_start..]
    }

    pub fn get(&self, Span(start, length): Span) -> Result<Bytes> {
        let end = start.saturating_add(length);
        ensure!(
            end <= self.manifest_start,
            InvalidModel,
            "the saved model refers to bytes {start} to {end}, which it lacks"
        );
        Ok(self.file.slice(start..end))
    }
}
