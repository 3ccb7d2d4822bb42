//! The operators that move elements without changing them. Their results are never empty here.

use tachylite_ir::{Padding, Result, Scalar, Sizes, TensorMut, element_count, ensure};

use crate::compute_type::widened;
use crate::strided::StridedLayout;
use crate::view::{View, scalar};

pub(crate) fn concat(inputs: &[&View], axis: usize, shape: &[usize]) -> Result<View> {
    let mut result = TensorMut::zeroed(inputs[0].dtype, shape)?;
    let mut layout = StridedLayout::row_major(shape);
    for input in inputs {
        input.copy_into(&mut result, &layout);
        layout.advance(axis, input.shape[axis] as i64);
    }
    Ok(result.into())
}

/// Here every kernel has a buffer of its own, which is 0 wherever it stores nothing.
pub(crate) fn assemble(parts: &[&View], shape: &[usize]) -> Result<View> {
    let mut result = TensorMut::zeroed(parts[0].dtype, shape)?;
    for part in parts {
        for (whole, part) in result.as_bytes_mut().iter_mut().zip(&part.dense()?.bytes) {
            *whole |= part;
        }
    }
    Ok(result.into())
}

pub(crate) fn pad(
    input: &View,
    padding: &[Padding],
    value: Scalar,
    shape: &[usize],
    sizes: &Sizes,
) -> Result<View> {
    let mut result = TensorMut::zeroed(input.dtype, shape)?;
    let mut layout = StridedLayout::row_major(shape);
    (scalar(value).broadcast(shape)).copy_into(&mut result, &layout);
    for (axis, ends) in padding.iter().enumerate() {
        layout.advance(axis, ends.before.evaluate(sizes)?);
    }
    input.copy_into(&mut result, &layout);
    Ok(result.into())
}

pub(crate) fn gather(data: &View, indices: &View, axis: usize, shape: &[usize]) -> Result<View> {
    let mut result = TensorMut::zeroed(data.dtype, shape)?;
    let size = data.shape[axis];
    if size == 0 {
        return Ok(result.into());
    }
    let (data, indices) = (data.dense()?, widened::<i128>(indices)?);
    let row_bytes = data.dtype.bytes_for(element_count(&data.shape[axis + 1..]));
    let mut rows = result.as_bytes_mut().chunks_mut(row_bytes);
    for table in data.bytes.chunks(size * row_bytes) {
        for (&index, row) in indices.iter().zip(&mut rows) {
            let position = from_start(index, size).clamp(0, size as i128 - 1) as usize;
            row.copy_from_slice(&table[position * row_bytes..][..row_bytes]);
        }
    }
    Ok(result.into())
}

pub(crate) fn gather_elements(data: &View, indices: &View, shape: &[usize]) -> Result<View> {
    let mut result = TensorMut::zeroed(data.dtype, shape)?;
    let (size, count, width) = (
        data.size_from_end(1),
        indices.size_from_end(1),
        data.dtype.bytes_for(1),
    );
    if size == 0 {
        return Ok(result.into());
    }
    let (data, elements) = (data.dense()?, result.as_bytes_mut().chunks_mut(width));
    for (at, (index, element)) in widened(indices)?.into_iter().zip(elements).enumerate() {
        let position = from_start(index, size).clamp(0, size as i128 - 1) as usize;
        element.copy_from_slice(&data.bytes[(at / count * size + position) * width..][..width]);
    }
    Ok(result.into())
}

pub(crate) fn compress(data: &View, keep: &View, shape: &[usize]) -> Result<View> {
    let (data, keep) = (data.dense()?, keep.dense()?);
    let row_bytes = data.dtype.bytes_for(element_count(&shape[1..]));
    let rows = data.bytes.chunks(row_bytes).zip(keep.bytes.iter());
    let kept = rows
        .filter(|(_, keep)| **keep != 0)
        .flat_map(|(row, _)| row);
    let bytes: Vec<_> = kept.copied().collect();
    let mut result = TensorMut::zeroed(data.dtype, shape)?;
    ensure!(
        bytes.len() == result.as_bytes_mut().len(),
        InvalidInput,
        "{} rows are kept, not {}",
        bytes.len() / row_bytes,
        shape[0]
    );
    result.as_bytes_mut().copy_from_slice(&bytes);
    Ok(result.into())
}

pub(crate) fn scatter(inputs: &[&View]) -> Result<View> {
    let (data, indices, updates) = (inputs[0], inputs[1], inputs[2].dense()?);
    let mut result = TensorMut::zeroed(data.dtype, &data.shape[..])?;
    data.copy_into(&mut result, &StridedLayout::row_major(&data.shape));
    let rows = data.shape[0];
    update_rows(
        result.as_bytes_mut(),
        rows,
        indices,
        &updates.bytes,
        |_, new| new,
    )?;
    Ok(result.into())
}

/// Merges each row of `updates` into the one of the `rows` of `data` that its index names.
pub(crate) fn update_rows<T: Copy>(
    data: &mut [T],
    rows: usize,
    indices: &View,
    updates: &[T],
    merge: impl Fn(T, T) -> T,
) -> Result<()> {
    let length = data.len() / rows;
    for (index, update) in widened(indices)?.into_iter().zip(updates.chunks(length)) {
        let position = usize::try_from(from_start(index, rows)).ok();
        if let Some(row) = position.and_then(|position| data.chunks_mut(length).nth(position)) {
            (row.iter_mut().zip(update)).for_each(|(old, &new)| *old = merge(*old, new));
        }
    }
    Ok(())
}

/// The position of an index that counts from the end if it is negative.
pub(crate) fn from_start(index: i128, size: usize) -> i128 {
    if index < 0 {
        index + size as i128
    } else {
        index
    }
}
