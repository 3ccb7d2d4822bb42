//! A device's features and limits, as kernels are chosen by them.

use tachylite_ir::DType;

use super::FloatControls;

/// The shape of one cooperative matrix multiplication.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FragmentShape {
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
}

/// Everything about a device that decides which kernels it gets.
#[derive(Debug, Clone, Default)]
pub(crate) struct Hardware {
    pub is_software: bool,
    pub storage_8_bit: bool,
    pub storage_16_bit: bool,
    pub int64: bool,
    pub float64: bool,
    pub float_controls: FloatControls,
    /// Present if f16 cooperative matrices are, with subgroups of exactly `subgroup_size`.
    pub fragment: Option<FragmentShape>,
    /// Whether there are bf16 ones of the same shape.
    pub bf16_fragments: bool,
    /// Whether there are ones of signed bytes, of the same shape but twice as deep.
    pub int8_fragments: bool,
    /// Whether four bytes can be multiplied by four others and summed in one instruction.
    pub dot_products: bool,
    pub subgroup_size: u32,
    pub can_require_subgroup_size: bool,
    /// A driver may run a kernel with subgroups this small, unless told not to; 1 if it has no
    /// shuffles.
    pub smallest_subgroup: u32,
    /// Multiprocessors: how many workgroups it takes to give all of the device some work.
    pub compute_units: u32,
    pub shared_bytes: u32,
    pub workgroup_threads: u32,
    pub workgroups_per_axis: u32,
    pub allocation_bytes: u64,
    /// Whether a larger buffer can be bound from several allocations.
    pub sparse_binding: bool,
    /// The elements that a thread moves at a time, if the user chose that.
    pub vector_width: Option<usize>,
    /// Nanoseconds per tick, and the mask of a timestamp's valid bits.
    pub timestamps: Option<(f32, u64)>,
}

impl FragmentShape {
    /// Whether the cooperative kernels can use this shape.
    pub(super) fn is_usable(self, subgroup_size: u32) -> bool {
        let sides = [self.rows, self.columns, self.depth];
        sides.iter().all(|side| [8, 16].contains(side)) && self.rows <= subgroup_size
    }
}

impl Hardware {
    /// The shape of cooperative matrices for operands of a type, if there are any.
    pub fn fragment_for(&self, dtype: DType) -> Option<FragmentShape> {
        let is_offered = dtype == DType::F16 || (dtype == DType::BF16 && self.bf16_fragments);
        self.fragment.filter(|_| is_offered)
    }

    pub(super) fn feature_names(&self) -> Vec<&'static str> {
        let features = [
            ("cooperative matrices", self.fragment.is_some()),
            ("bf16 matrices", self.bf16_fragments),
            ("8-bit matrices", self.int8_fragments),
            ("integer dot products", self.dot_products),
            ("8-bit storage", self.storage_8_bit),
            ("16-bit storage", self.storage_16_bit),
            ("i64", self.int64),
            ("f64", self.float64),
            ("subnormals", self.float_controls.subnormals.contains(&32)),
            ("sparse binding", self.sparse_binding),
            ("timestamps", self.timestamps.is_some()),
        ];
        let present = features.into_iter().filter(|&(_, present)| present);
        present.map(|(name, _)| name).collect()
    }
}
