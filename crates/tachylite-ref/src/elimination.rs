//! Determinants and inverses, by Gauss–Jordan elimination with partial pivoting.

use tachylite_ir::{Result, element_count};

use crate::cancellation;
use crate::compute_type::{narrowed, widened, zeros};
use crate::view::View;

/// The inverses if `inverts`, and else the determinants.
pub(crate) fn eliminate(matrices: &View, inverts: bool, shape: &[usize]) -> Result<View> {
    let (elements, size) = (widened::<f64>(matrices)?, matrices.size_from_end(1));
    let mut results = zeros::<f64>(element_count(shape))?;
    let mut all_rows = elements.chunks(size.max(1));
    for result in results.chunks_mut(if inverts { size * size } else { 1 }) {
        let with_identity = |(index, row): (usize, &[f64])| {
            let unit = (0..size).map(|column| f64::from(column == index));
            Vec::from_iter(row.iter().copied().chain(unit))
        };
        let mut rows = Vec::from_iter(all_rows.by_ref().take(size).enumerate().map(with_identity));
        let mut determinant = 1.0;
        for step in 0..size {
            cancellation::check()?;
            let magnitude = |row: usize| rows[row][step].abs();
            let larger = |best, row| {
                if magnitude(row) > magnitude(best) {
                    row
                } else {
                    best
                }
            };
            let best = (step..size).fold(step, larger);
            rows.swap(step, best);
            let pivot = rows[step][step];
            determinant *= if best == step { pivot } else { -pivot };
            // A determinant of 0 must not become NaN.
            let divisor = if pivot == 0.0 && !inverts { 1.0 } else { pivot };
            let unit_row = Vec::from_iter(rows[step].iter().map(|element| element / divisor));
            for row in &mut rows {
                let factor = row[step];
                (row.iter_mut().zip(&unit_row))
                    .for_each(|(element, unit)| *element -= factor * unit);
            }
            rows[step] = unit_row;
        }
        match inverts {
            true => (result.chunks_mut(size).zip(rows))
                .for_each(|(to, row)| to.copy_from_slice(&row[size..])),
            false => result[0] = determinant,
        }
    }
    narrowed(matrices.dtype, shape, &results)
}
