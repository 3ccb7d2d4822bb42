//! Tensors in host memory.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::{DType, Element, Result, Scalar, element_count, ensure, error};

/// An immutable, row-major array in host memory. Cloning one shares its elements.
///
/// Two tensors are equal when their types, shapes and bits are.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Aligned for `dtype`, and all 0 or 1 if that is `bool`.
    bytes: Bytes,
    /// Counts what shares the memory, if that is on the heap and was given up by its maker.
    holders: Option<Arc<()>>,
    /// For strings, where each starts in `bytes`, and then where the next would.
    string_starts: Option<Arc<Vec<usize>>>,
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, &self.bytes) == (other.dtype, &other.shape, &other.bytes)
    }
}

impl Eq for Tensor {}

/// Lends a tensor's memory to [`Bytes`], which then counts among its holders.
struct Holder(Tensor);

impl AsRef<[u8]> for Holder {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

/// Lends a vector's memory to [`Bytes`], which keeps its alignment.
struct Owner<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Follows each string of a tensor. It is no part of any UTF-8 text.
pub(crate) const END_OF_STRING: u8 = 0xff;

pub(crate) fn check_byte_length(dtype: DType, shape: &[usize], length: usize) -> Result<()> {
    ensure!(
        dtype != DType::String,
        InvalidInput,
        "strings have no fixed size in bytes"
    );
    let expected = dtype.bytes_for(element_count(shape));
    ensure!(
        length == expected,
        InvalidInput,
        "{dtype}{shape:?} takes {expected} bytes, but the data has {length}"
    );
    Ok(())
}

fn check_count(shape: &[usize], count: usize) -> Result<()> {
    ensure!(
        count == element_count(shape),
        InvalidInput,
        "the shape {shape:?} holds {} elements, but {count} were given",
        element_count(shape)
    );
    Ok(())
}

/// Makes room for more, and fails instead of aborting if there is too little memory.
#[inline]
fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = (vector.len().saturating_add(more)).saturating_mul(2 * size_of::<T>());
    ensure!(
        more <= vector.capacity() - vector.len()
            || (crate::fits_in_memory(bytes) && vector.try_reserve(more).is_ok()),
        OutOfMemory,
        "too little memory for the strings"
    );
    Ok(())
}

impl Tensor {
    /// A tensor of the given shape. A `Vec` of elements is taken over without a copy.
    ///
    /// Fails if the number of elements is not the product of the shape.
    pub fn new<T: Element>(
        shape: impl Into<Vec<usize>>,
        elements: impl Into<Vec<T>>,
    ) -> Result<Self> {
        let (shape, elements) = (shape.into(), elements.into());
        check_count(&shape, elements.len())?;
        Ok(Self::from_parts(shape, elements))
    }

    /// A tensor with one axis.
    pub fn vector<T: Element>(elements: impl Into<Vec<T>>) -> Self {
        let elements = elements.into();
        Self::from_parts(vec![elements.len()], elements)
    }

    /// A tensor with no axes and one element.
    pub fn scalar<T: Element>(element: T) -> Self {
        Self::from_parts(Vec::new(), vec![element])
    }

    /// A tensor copied from little-endian bytes. For `bool`, any byte but 0 is true.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: &[u8]) -> Result<Self> {
        let shape = shape.into();
        check_byte_length(dtype, &shape, bytes.len())?;
        let mut tensor = TensorMut::zeroed(dtype, shape)?;
        tensor.as_bytes_mut().copy_from_slice(bytes);
        Ok(tensor.freeze())
    }

    /// A tensor that reads little-endian bytes where they are, and keeps their owner alive. They
    /// are copied only if they are misaligned, or of `bool`.
    ///
    /// ```
    /// # use tachylite_ir::{DType, Tensor};
    /// let pixels: std::sync::Arc<[u8]> = vec![7; 6].into();
    /// let tensor = Tensor::from_owner(DType::U8, [2, 3], pixels.clone())?;
    /// assert_eq!(tensor.as_bytes().as_ptr(), pixels.as_ptr());
    /// # Ok::<(), tachylite_ir::Error>(())
    /// ```
    pub fn from_owner(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        owner: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        Self::from_shared(dtype, shape.into(), Bytes::from_owner(owner))
    }

    /// As [`Tensor::from_owner`], for writable memory that only the owner refers to.
    #[doc(hidden)]
    pub fn from_sole_owner(
        dtype: DType,
        shape: Vec<usize>,
        owner: impl AsRef<[u8]> + AsMut<[u8]> + Send + 'static,
    ) -> Result<Self> {
        Ok(Self {
            holders: Some(Arc::default()),
            ..Self::from_owner(dtype, shape, owner)?
        })
    }

    /// The same elements in writable memory that nothing else refers to. They are copied unless
    /// that is so already.
    #[doc(hidden)]
    pub fn into_exclusive(mut self) -> Result<Self> {
        match self.holders.as_mut().and_then(Arc::get_mut) {
            Some(()) => Ok(self),
            None if self.dtype == DType::String => {
                Self::from_strings(self.shape(), self.to_strings()?)
            }
            None => Self::from_bytes(self.dtype, self.shape, &self.bytes),
        }
    }

    /// A tensor of [`DType::String`].
    ///
    /// Fails if the number of strings is not the product of the shape.
    pub fn from_strings(
        shape: impl Into<Vec<usize>>,
        strings: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let strings = strings.into_iter();
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        reserve(&mut starts, strings.size_hint().0)?;
        for string in strings {
            let string = string.as_ref().as_bytes();
            reserve(&mut bytes, string.len() + 1)?;
            bytes.extend_from_slice(string);
            bytes.push(END_OF_STRING);
            starts.push(bytes.len());
        }
        let (shape, count) = (shape.into(), starts.len() - 1);
        check_count(&shape, count)?;
        Ok(Self {
            dtype: DType::String,
            shape,
            bytes: bytes.into(),
            holders: Some(Arc::default()),
            string_starts: Some(starts.into()),
        })
    }

    /// The strings in row-major order. Fails if the element type is not [`DType::String`].
    pub fn to_strings(&self) -> Result<Vec<&str>> {
        self.strings().map(Iterator::collect)
    }

    /// As [`Tensor::to_strings`], one by one.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str> + Clone> {
        ensure!(
            self.dtype == DType::String,
            InvalidInput,
            "the tensor holds {}, not strings",
            self.dtype
        );
        Ok((0..self.len()).map(|position| self.string(position)))
    }

    /// The string at a position in row-major order, or the empty one if there is none.
    #[doc(hidden)]
    #[inline]
    pub fn string(&self, position: usize) -> &str {
        let starts = self.string_starts.as_ref();
        match starts.and_then(|starts| starts.get(position..)) {
            Some(&[start, next, ..]) => {
                str::from_utf8(&self.bytes[start..next - 1]).unwrap_or_default()
            }
            _ => "",
        }
    }

    fn from_parts<T: Element>(shape: Vec<usize>, elements: Vec<T>) -> Self {
        Self {
            dtype: T::DTYPE,
            shape,
            bytes: Bytes::from_owner(Owner(elements)),
            holders: Some(Arc::default()),
            string_starts: None,
        }
    }

    /// As [`Tensor::from_owner`], for bytes that are shared already.
    #[doc(hidden)]
    pub fn from_shared(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        check_byte_length(dtype, &shape, bytes.len())?;
        Self::from_stored(dtype, shape, bytes)
    }

    /// The same for the bytes of a constant, which are known to fit, and may be those of strings.
    #[doc(hidden)]
    pub fn from_stored(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(dtype.bytes_for(1));
        if !is_aligned || dtype == DType::Bool {
            return Self::from_bytes(dtype, shape, &bytes);
        }
        let string_starts = (dtype == DType::String).then(|| {
            let nexts = (1..)
                .zip(&bytes)
                .filter(|(_, byte)| **byte == END_OF_STRING);
            Arc::new([0].into_iter().chain(nexts.map(|(next, _)| next)).collect())
        });
        Ok(Self {
            dtype,
            shape,
            bytes,
            holders: None,
            string_starts,
        })
    }

    /// The elements as bytes that keep their memory alive.
    #[doc(hidden)]
    pub fn shared_bytes(&self) -> Bytes {
        match self.holders {
            Some(_) => Bytes::from_owner(Holder(self.clone())),
            // Another owner for each view of a view would make a chain too long to drop.
            None => self.bytes.clone(),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The sizes of the axes, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        element_count(&self.shape)
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements in row-major order. Fails if `T` is not the element type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        check_element::<T>(self.dtype)?;
        if self.is_empty() {
            return Ok(&[]);
        }
        bytemuck::checked::try_cast_slice(&self.bytes).map_err(|cause| error!(Internal, "{cause}"))
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Every element converted to `f64`, whatever its numeric type. A string gives NaN.
    pub fn to_f64_vec(&self) -> Vec<f64> {
        match self.dtype {
            DType::String => vec![f64::NAN; self.len()],
            _ => Scalar::elements_of(self).map(Scalar::to_f64).collect(),
        }
    }

    /// The same elements under another shape, without a copy.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        ensure!(
            element_count(&shape) == self.len(),
            InvalidInput,
            "cannot reshape {:?} to {shape:?}",
            self.shape
        );
        Ok(Self {
            shape,
            ..self.clone()
        })
    }
}

fn check_element<T: Element>(dtype: DType) -> Result<()> {
    ensure!(
        T::DTYPE == dtype,
        InvalidInput,
        "the tensor holds {dtype}, not {}",
        T::DTYPE
    );
    Ok(())
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        write!(formatter, "{}{:?} {{", self.dtype, self.shape)?;
        let elements: Vec<_> = match self.to_strings() {
            Ok(strings) => strings
                .iter()
                .take(SHOWN)
                .map(|text| format!("{text:?}"))
                .collect(),
            Err(_) => Scalar::elements_of(self)
                .take(SHOWN)
                .map(|number| number.to_string())
                .collect(),
        };
        for (position, element) in elements.iter().enumerate() {
            let separator = if position == 0 { "" } else { ", " };
            write!(formatter, "{separator}{element}")?;
        }
        formatter.write_str(if self.len() > SHOWN { ", ...}" } else { "}" })
    }
}

/// A tensor that is still being written.
#[derive(Debug)]
pub struct TensorMut {
    dtype: DType,
    shape: Vec<usize>,
    /// `u64`s, so that the memory is aligned for every element type.
    storage: Vec<u64>,
    byte_length: usize,
}

impl TensorMut {
    /// A tensor of zeros. Fails instead of aborting if there is too little memory.
    pub fn zeroed(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        ensure!(
            dtype != DType::String,
            InvalidInput,
            "strings cannot be written in place"
        );
        let byte_length = dtype.bytes_for(element_count(&shape));
        let storage = crate::zeroed_vec(byte_length.div_ceil(size_of::<u64>()))
            .ok_or_else(|| error!(OutOfMemory, "too little memory for {dtype}{shape:?}"))?;
        Ok(Self {
            dtype,
            shape,
            storage,
            byte_length,
        })
    }

    /// The elements as little-endian bytes, aligned for any element type.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.storage)[..self.byte_length]
    }

    /// The elements in row-major order. Fails if `T` is not the element type.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        check_element::<T>(self.dtype)?;
        bytemuck::checked::try_cast_slice_mut(self.as_bytes_mut())
            .map_err(|cause| error!(Internal, "{cause}"))
    }

    /// The finished tensor.
    pub fn freeze(mut self) -> Tensor {
        let all_bits = |bytes: &[u8]| bytes.iter().fold(0, |bits, byte| bits | byte);
        if self.dtype == DType::Bool && all_bits(self.as_bytes_mut()) > 1 {
            for byte in self.as_bytes_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
        let mut bytes = Bytes::from_owner(Owner(self.storage));
        bytes.truncate(self.byte_length);
        Tensor {
            dtype: self.dtype,
            shape: self.shape,
            bytes,
            holders: Some(Arc::default()),
            string_starts: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misfits_are_errors() {
        let message = |result: Result<Tensor>| result.unwrap_err().to_string();
        assert_eq!(
            message(Tensor::new([2, 2], [1.0_f32; 3])),
            "the shape [2, 2] holds 4 elements, but 3 were given"
        );
        assert_eq!(
            message(Tensor::from_bytes(DType::I32, [2], &[0; 7])),
            "i32[2] takes 8 bytes, but the data has 7"
        );
        assert!(Tensor::scalar(1_i32).as_slice::<f32>().is_err());
        assert!(TensorMut::zeroed(DType::F32, [usize::MAX, 2]).is_err());
    }

    #[test]
    fn a_constant_gives_its_strings_back() {
        let strings = Tensor::from_strings([2], ["", "abc"]).unwrap();
        let constant = crate::Constant::from(strings.clone());
        assert_eq!(constant.stored().unwrap(), Some(strings));
    }

    #[test]
    fn strings_are_not_numbers() {
        let strings = Tensor::from_strings([2], ["12", "abc"]).unwrap();
        assert_eq!(format!("{:?}", strings.to_f64_vec()), "[NaN, NaN]");
    }

    #[test]
    fn any_nonzero_byte_is_true() {
        let tensor = Tensor::from_bytes(DType::Bool, [3], &[0, 1, 7]).unwrap();
        assert_eq!(tensor.as_slice::<bool>().unwrap(), [false, true, true]);
    }

    #[test]
    fn only_memory_that_is_shared_is_copied_to_make_it_exclusive() {
        let is_kept = |tensor: Tensor| {
            let start = tensor.as_bytes().as_ptr();
            tensor.into_exclusive().unwrap().as_bytes().as_ptr() == start
        };
        let new = || Tensor::vector([1_u8, 2]);
        assert!(is_kept(new()));
        let tensor = new();
        assert!(!is_kept(tensor.reshape([2, 1]).unwrap()));
        let _constant = crate::Constant::from(tensor.clone());
        assert!(!is_kept(tensor));
        assert!(!is_kept(
            Tensor::from_owner(DType::U8, [2], [1, 2]).unwrap()
        ));
    }

    #[test]
    fn misaligned_shared_bytes_are_copied() {
        let bytes = Tensor::vector([0x0100_u32, 0]).shared_bytes().slice(1..5);
        let tensor = Tensor::from_shared(DType::U32, vec![1], bytes).unwrap();
        assert_eq!(tensor.as_slice::<u32>().unwrap(), [1]);
    }
}
