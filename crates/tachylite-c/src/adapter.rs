//! `OrtLoraAdapter`: named tensors in a FlatBuffer, which a run takes as further inputs.

use std::ffi::c_void;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use ort_sys::OrtLoraAdapter;

use crate::abi::{Array, handles};
use crate::allocator::Allocator;
use crate::element;
use crate::status::{Result, status};
use crate::tensor::Tensor;
use crate::value::Value;

#[derive(Clone)]
pub struct Adapter(pub Arc<[(String, Value)]>);

handles!(Adapter: OrtLoraAdapter);

pub fn load(path: PathBuf, _: Option<Allocator>) -> Result<Box<Adapter>> {
    parse(&fs::read(&path).map_err(|cause| status!(ORT_NO_SUCHFILE, "{path:?}: {cause}"))?)
}

pub fn read(
    data: Array<*const c_void>,
    length: usize,
    _: Option<Allocator>,
) -> Result<Box<Adapter>> {
    parse(data.bytes(length)?)
}

fn parse(file: &[u8]) -> Result<Box<Adapter>> {
    let parameters = parameters(Place { file, offset: 0 });
    let parameters = parameters.ok_or_else(|| {
        status!(
            ORT_FAIL,
            "not a LoRA adapter of version 1, or a damaged one"
        )
    })?;
    Ok(Box::new(Adapter(parameters.into())))
}

/// The root is a table of three versions and the parameters. Each of those is a table of a name,
/// dims, an element type and bytes.
fn parameters(start: Place) -> Option<Vec<(String, Value)>> {
    let root = start.follow()?;
    if start.after(4).bytes(4)? != b"TORT" || root.field(0)?.word()? != 1 {
        return None;
    }
    // Parameters that share their bytes could otherwise take far more memory than the file.
    let mut budget = start.file.len();
    let list = root.field(3)?.follow()?;
    let parameter = |index: usize| {
        let table = list.after(4 + 4 * index).follow()?;
        let mut vector = |field, size| {
            let bytes = table
                .field(field)
                .map_or(Some(&[][..]), |field| field.vector(size))?;
            budget = budget.checked_sub(bytes.len())?;
            Some(bytes)
        };
        let (name, dims, bytes) = (vector(0, 1)?, vector(1, 8)?, vector(3, 1)?);
        let size = |bytes: &[u8; 8]| usize::try_from(i64::from_le_bytes(*bytes)).ok();
        let shape: Vec<_> = dims.as_chunks().0.iter().map(size).collect::<Option<_>>()?;
        let dtype = element::dtype(table.field(2)?.word()?.cast_signed()).ok()?;
        let tensor = Tensor::from_result(tachylite::Tensor::from_bytes(dtype, shape, bytes).ok()?);
        Some((
            str::from_utf8(name).ok()?.into(),
            Value::Tensor(tensor.ok()?.into()),
        ))
    };
    (0..list.word()? as usize).map(parameter).collect()
}

/// A position in a FlatBuffer. Every read is checked.
#[derive(Clone, Copy)]
struct Place<'a> {
    file: &'a [u8],
    offset: usize,
}

impl<'a> Place<'a> {
    fn after(self, bytes: usize) -> Self {
        let offset = self.offset.saturating_add(bytes);
        Self { offset, ..self }
    }

    fn bytes(self, length: usize) -> Option<&'a [u8]> {
        self.file.get(self.offset..)?.get(..length)
    }

    fn half_word(self) -> Option<usize> {
        Some(u16::from_le_bytes(self.bytes(2)?.try_into().ok()?).into())
    }

    fn word(self) -> Option<u32> {
        Some(u32::from_le_bytes(self.bytes(4)?.try_into().ok()?))
    }

    fn follow(self) -> Option<Self> {
        Some(self.after(self.word()? as usize))
    }

    /// A field of the table that starts here, found through its vtable.
    fn field(self, index: usize) -> Option<Self> {
        let offset = self
            .offset
            .checked_sub_signed(self.word()?.cast_signed() as isize)?;
        let (vtable, slot) = (Self { offset, ..self }, 4 + 2 * index);
        let within = vtable.after(slot).half_word()?;
        (slot < vtable.half_word()? && within != 0).then(|| self.after(within))
    }

    /// The bytes of the vector that this field points to, whose elements have `size` bytes.
    fn vector(self, size: usize) -> Option<&'a [u8]> {
        let vector = self.follow()?;
        vector
            .after(4)
            .bytes((vector.word()? as usize).checked_mul(size)?)
    }
}
