//! Loads and stores through layouts, as wide as contiguity and alignment allow.

use rspirv::dr::Operand;
use rspirv::spirv::{Capability, MemoryAccess, Op, StorageClass};
use tachylite_ir::{DType, Layout};

use super::writer::ids;
use super::{Argument, Emitter, Id, Point};

/// The widest access that GPUs have.
const WIDEST_BYTES: usize = 16;

/// How the components of a point are divided among memory accesses.
#[derive(Clone, Copy)]
pub(super) struct Access {
    dtype: DType,
    /// The components that one access serves.
    width: usize,
    /// The elements that it moves: one for each component, or one for them all.
    elements: usize,
    /// Whether a load hides that the memory is read-only, which would let a compiler put it off.
    pub is_pinned: bool,
}

impl Access {
    /// The widest access of at most `widest` elements.
    pub fn new(layout: &Layout, dtype: DType, width: usize, widest: usize) -> Self {
        let access = |width, elements| Self {
            dtype,
            width,
            elements,
            is_pinned: false,
        };
        let Some(innermost) = layout.axes.last().and_then(|modes| modes.last()) else {
            return access(width, 1);
        };
        let mut strides = layout.axes.iter().flatten().map(|mode| &mode.stride);
        strides.next_back();
        let is_aligned = |candidate| {
            let mut distances = strides.clone().chain([&layout.offset]);
            distances.all(|distance| distance.is_multiple_of(candidate))
        };
        // Components never leave their axis, so they can straddle only the boundaries between its
        // modes.
        let has_several_modes = layout.axes.last().is_some_and(|modes| modes.len() > 1);
        for candidate in [16, 8, 4, 2] {
            if !width.is_multiple_of(candidate)
                || (has_several_modes && !innermost.size.is_multiple_of(candidate))
            {
                continue;
            }
            if innermost.stride == 0 {
                return access(candidate, 1);
            }
            // Less than a word would ask for 16-bit storage on behalf of an 8-bit type.
            let fits = (4..=WIDEST_BYTES).contains(&dtype.bytes_for(candidate));
            if innermost.stride == 1 && fits && candidate <= widest && is_aligned(candidate) {
                return access(candidate, candidate);
            }
        }
        access(1, 1)
    }

    fn bytes(self) -> usize {
        self.dtype.bytes_for(self.elements)
    }

    /// The words that the accesses for `width` components give.
    pub fn words(self, width: usize) -> usize {
        width / self.width * self.bytes().div_ceil(4)
    }

    /// The accesses that `width` components take.
    pub fn count(self, width: usize) -> usize {
        width / self.width
    }

    /// Whether the words hold the components one after the other, with no gaps or repeats.
    pub fn is_packed(self) -> bool {
        self.elements == self.width && self.bytes() >= 4
    }
}

impl<'e> Emitter<'e> {
    pub(super) fn access(&self, layout: &Layout, dtype: DType, width: usize) -> Access {
        let widest = self.hardware.vector_width.unwrap_or(usize::MAX);
        Access {
            is_pinned: self.pins_loads,
            ..Access::new(layout, dtype, width, widest)
        }
    }

    /// The type that an access of so many bytes moves.
    fn unit_type(&self, bytes: usize) -> Id {
        let capabilities = match bytes {
            1 => [Capability::StorageBuffer8BitAccess, Capability::Int8],
            2 => [Capability::StorageBuffer16BitAccess, Capability::Int16],
            _ => return self.vector_type(self.word_type(), bytes / 4),
        };
        for capability in capabilities {
            self.require(capability);
        }
        self.integer_type(8 * bytes as u32)
    }

    /// Points to one of the units of `bytes` that start at an address. `position` is of the index
    /// type.
    pub(super) fn unit_pointer(&self, address: Id, position: Id, bytes: usize, writes: bool) -> Id {
        let (class, unit) = (StorageClass::PhysicalStorageBuffer, self.unit_type(bytes));
        let mut known = self.array_pointers.borrow_mut();
        let array_pointer = *known.entry((bytes, writes)).or_insert_with(|| {
            let array = self.declare_new(Op::TypeRuntimeArray, None, ids(&[unit]));
            self.pointer_type(class, self.block_type(array, bytes as u32, writes))
        });
        // Drivers compute the offset of an element in 32 bits, so a wide one is added to the address.
        let (address, position) = match self.index_type {
            DType::I32 => (address, position),
            wide => {
                let ty = self.ty(wide);
                let offset = self.op(Op::IMul, ty, &[position, self.number(wide, bytes as i64)]);
                let sum = self.op(
                    Op::IAdd,
                    ty,
                    &[self.op(Op::Bitcast, ty, &[address]), offset],
                );
                let words = self.op(Op::Bitcast, self.vector_type(self.word_type(), 2), &[sum]);
                (words, self.word(0))
            }
        };
        let array = self.op(Op::Bitcast, array_pointer, &[address]);
        let path = [array, self.word(0), position];
        self.op(Op::AccessChain, self.pointer_type(class, unit), &path)
    }

    /// The words of one unit. A unit of less than a word is extended with zeros.
    pub(super) fn load_unit(&self, address: Id, position: Id, bytes: usize) -> Vec<Id> {
        self.load_through(self.unit_pointer(address, position, bytes, false), bytes)
    }

    fn load_through(&self, pointer: Id, bytes: usize) -> Vec<Id> {
        let ty = self.unit_type(bytes);
        let unit = self.instruction(Op::Load, ty, aligned(&[pointer], bytes));
        match bytes {
            1 | 2 => vec![self.op(Op::UConvert, self.word_type(), &[unit])],
            _ => self.flatten(unit, ty),
        }
    }

    pub(super) fn store_unit(&self, address: Id, position: Id, bytes: usize, words: Vec<Id>) {
        let (pointer, ty) = (
            self.unit_pointer(address, position, bytes, true),
            self.unit_type(bytes),
        );
        let unit = match bytes {
            1 | 2 => self.op(Op::UConvert, ty, &words),
            _ => self.compose(ty, &mut words.into_iter()),
        };
        self.statement(Op::Store, aligned(&[pointer, unit], bytes));
    }

    /// Where each access of a point is, counted in accesses.
    fn positions(&'e self, layout: &Layout, access: Access, point: &Point<'e>) -> Vec<Id> {
        let position = |component| {
            (self.offset(layout, &point.component(component)) / access.elements).position()
        };
        (0..point.width)
            .step_by(access.width)
            .map(position)
            .collect()
    }

    /// The words of a load, or zeros where the point's guard fails.
    ///
    /// The guard covers the bare accesses and nothing else, so that the driver can predicate them
    /// and need not wait for one before it issues the next.
    pub(super) fn fetch(
        &'e self,
        input: usize,
        layout: &Layout,
        access: Access,
        point: &Point<'e>,
    ) -> Vec<Id> {
        // Binding checks the kernel's own views, but knows nothing of the weights that it rearranged.
        if let Argument::Weight(weight) = &self.inputs[input]
            && input >= self.own_inputs
            && let Err(error) = weight.check_view(layout, access.dtype)
        {
            self.fail(error);
        }
        let address = self.argument(self.inputs[input].clone());
        let positions = self.positions(layout, access, point);
        self.when(point.guard, self.word_type(), || {
            let load = |position| {
                let pointer =
                    self.unit_pointer(address, position, access.bytes(), access.is_pinned);
                self.load_through(pointer, access.bytes())
            };
            positions.into_iter().flat_map(load).collect()
        })
    }

    /// The components that [`Emitter::fetch`] gave as words.
    pub(super) fn decode(&self, access: Access, words: &[Id]) -> Vec<Id> {
        let units = words.chunks(access.words(access.width));
        let components = units.flat_map(|unit| {
            let elements = self.unpack(access.dtype, unit, access.elements);
            elements.repeat(access.width / access.elements)
        });
        components.collect()
    }

    pub fn store(
        &'e self,
        output: usize,
        layout: &Layout,
        dtype: DType,
        point: &Point<'e>,
        components: &[Id],
    ) {
        let access = self.access(layout, dtype, point.width);
        let address = self.argument(Argument::address_of(&self.outputs[output]));
        let positions = self.positions(layout, access, point);
        self.when(point.guard, self.word_type(), || {
            for (position, components) in positions.into_iter().zip(components.chunks(access.width))
            {
                self.store_unit(
                    address,
                    position,
                    access.bytes(),
                    self.pack(dtype, components),
                );
            }
            Vec::new()
        });
    }
}

fn aligned(operands: &[Id], bytes: usize) -> Vec<Operand> {
    let alignment = [
        MemoryAccess::ALIGNED.into(),
        Operand::LiteralBit32(bytes as u32),
    ];
    ids(operands).into_iter().chain(alignment).collect()
}
