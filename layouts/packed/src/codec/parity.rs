//! A Reed-Solomon erasure code: any `data` columns of a stripe can rebuild the others.
//!
//! Columns `0..data` are the data strips, and the columns after them are parity strips. Each byte
//! of parity depends only on the data bytes at the same offset, so any byte range can be rebuilt
//! alone. Sums and products are those of GF(2^8), where adding is XOR.

use std::array;

use reed_solomon_erasure::galois_8::{div, mul, mul_slice_xor};
use swapmeet_protocol::limits::MAX_GROUP_SLABS;

const MAX_DATA_COLUMNS: usize = 8;

/// Adds `factor` times each byte of `from` to the same byte of `to`.
///
/// # Panics
///
/// If the lengths differ.
pub fn add_scaled(factor: u8, from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    match factor {
        0 => {}
        1 => to.iter_mut().zip(from).for_each(|(to, from)| *to ^= from),
        _ => mul_slice_xor(factor, from, to),
    }
}

/// Parity strip `r` is the sum over the data strips `c` of `encoding_factor(r, c)` times strip `c`.
/// Every factor of row 0 is 1, so the first parity strip is plain XOR.
///
/// # Panics
///
/// If no group has such a row or column.
pub fn encoding_factor(parity_row: usize, data_column: usize) -> u8 {
    assert!(data_column < MAX_DATA_COLUMNS && parity_row < MAX_GROUP_SLABS - MAX_DATA_COLUMNS);
    // These are the entries 1 / (x + y) of a Cauchy matrix, with each column divided by its first
    // entry. Every square part of such a matrix has an inverse, so any choice of sources decodes.
    let x_plus_y = |row| u8::try_from((MAX_DATA_COLUMNS + row) ^ data_column).expect("under 16");
    div(x_plus_y(0), x_plus_y(parity_row))
}

/// Data column `target` is the sum over the columns `c` in the bit mask `sources` of `factors[c]`
/// times column `c`. The factors of all other columns are 0.
///
/// # Panics
///
/// Unless `sources` has exactly `data` columns of the stripe, and `target` is a data column.
pub fn decoding_factors(data: usize, sources: u16, target: usize) -> [u8; MAX_GROUP_SLABS] {
    assert!(target < data && data <= MAX_DATA_COLUMNS && sources.count_ones() as usize == data);
    let is_source = |column: &usize| sources >> column & 1 == 1;
    if is_source(&target) {
        return array::from_fn(|column| u8::from(column == target));
    }

    // Each equation lists a factor for every column, such that the columns sum to zero. There is
    // one for each parity source, and so one for each missing data column.
    let mut equations = [[0; MAX_GROUP_SLABS]; MAX_GROUP_SLABS - MAX_DATA_COLUMNS];
    for (equation, parity) in equations.iter_mut().zip((data..MAX_GROUP_SLABS).filter(is_source)) {
        for (column, factor) in equation[..data].iter_mut().enumerate() {
            *factor = encoding_factor(parity - data, column);
        }
        equation[parity] = 1;
    }

    // Gaussian elimination uses up one equation to remove each other missing column from the rest.
    // No pivot is zero, because every square part of the encoding matrix has an inverse.
    let mut used = 0;
    for missing in (0..data).filter(|column| !is_source(column) && *column != target) {
        let pivot = equations[used];
        used += 1;
        for equation in &mut equations[used..] {
            add_scaled(div(equation[missing], pivot[missing]), &pivot, equation);
        }
    }
    let scale = div(1, equations[used][target]);
    equations[used][target] = 0;
    equations[used].map(|factor| mul(factor, scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRIP_BYTES: usize = 83;

    /// Random data strips, followed by as many parity strips as a group can have.
    fn stripe(data: usize) -> Vec<[u8; STRIP_BYTES]> {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut strips: Vec<_> = (0..data).map(|_| array::from_fn(|_| rng.u8(..))).collect();
        for row in 0..MAX_GROUP_SLABS - MAX_DATA_COLUMNS {
            let mut parity = [0; STRIP_BYTES];
            for (column, strip) in strips[..data].iter().enumerate() {
                add_scaled(encoding_factor(row, column), strip, &mut parity);
            }
            strips.push(parity);
        }
        strips
    }

    /// A stripe with less parity is the start of one with more, so this covers every shape.
    #[test]
    fn every_choice_of_sources_rebuilds_any_range_of_every_data_column() {
        let mut rng = fastrand::Rng::with_seed(2);
        for data in 1..=MAX_DATA_COLUMNS {
            let strips = stripe(data);
            let masks = (0..1u16 << strips.len()).filter(|mask| mask.count_ones() as usize == data);
            for (sources, target) in masks.flat_map(|mask| (0..data).map(move |it| (mask, it))) {
                let factors = decoding_factors(data, sources, target);
                for range in [0..STRIP_BYTES, rng.usize(..40)..rng.usize(40..STRIP_BYTES)] {
                    let mut rebuilt = vec![0; range.len()];
                    for (column, &factor) in factors.iter().enumerate() {
                        if sources >> column & 1 == 1 {
                            add_scaled(factor, &strips[column][range.clone()], &mut rebuilt);
                        } else {
                            assert_eq!(factor, 0);
                        }
                    }
                    assert_eq!(rebuilt, strips[target][range], "{data}, {sources:b}, {target}");
                }
            }
        }
    }

    /// Parity on the donors outlives the worker that computed it.
    #[test]
    fn the_encoding_factors_never_change() {
        let factors: [[u8; 8]; 3] =
            array::from_fn(|row| array::from_fn(|column| encoding_factor(row, column)));
        assert_eq!(factors[0], [1; 8]);
        assert_eq!(factors[1], [156, 172, 153, 220, 171, 60, 151, 92]);
        assert_eq!(factors[2], [166, 44, 70, 38, 187, 48, 123, 72]);
    }

    #[test]
    fn scaled_strips_are_added_byte_by_byte() {
        let from: Vec<u8> = (0..=255).collect();
        for factor in 0..=255 {
            let mut to = vec![0x5a; from.len()];
            add_scaled(factor, &from, &mut to);
            assert!(from.iter().zip(to).all(|(&from, to)| to == 0x5a ^ mul(factor, from)));
            add_scaled(factor, &[], &mut []);
        }
    }
}
