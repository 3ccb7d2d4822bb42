//! The rewrite of a decoder's states into pools, and of its attention into `paged_attention`.
//!
//! Exporters reach attention from the cache through views of every kind: they repeat shared heads, merge
//! the batch with the heads, or keep keys and values in one tensor. Comparing [`Layout`]s sees through all
//! of those.

use tachylite_ir::ScalarOp::{Add, And, Cast, Mul, ShiftRight};
use tachylite_ir::{
    Attention, DType, Dim, Layout, Mode, Module, Op, Padding, PagedAttention, Result, Scalar,
    Slice, TensorType, ValueId, ensure, error, permuted,
};

use super::band::{Band, find_band};
use super::inputs::new_positions;
use super::{DecoderInput, Lengths, PagedSizes};
use crate::rewrite::{Rewriter, need};
use crate::simplify;

/// A tensor of keys or values, in the original module.
struct Cache {
    /// What its output is a view of: the concatenation, or the new rows if there is no past.
    base: ValueId,
    /// The views and casts from there to the output.
    steps: Vec<Op>,
    /// The output's axes, with that of the positions first.
    order: Vec<usize>,
    /// The output as `[positions, heads, features]`, within the base.
    layout: Layout,
    /// The type of its pool.
    ty: TensorType,
    /// Its position among the pools.
    pool: usize,
}

/// The keys or the values of one attention: some neighbouring heads of a cache.
struct CacheRead<'a> {
    cache: &'a Cache,
    heads: Slice,
}

struct Pager<'a> {
    module: &'a Module,
    rewriter: Rewriter<'a>,
    lengths: &'a Lengths,
    sizes: &'a PagedSizes,
    /// Parameters of the paged module.
    length: ValueId,
    block_table: ValueId,
    state_rows: ValueId,
    pools: Vec<ValueId>,
}

/// The module with pools, which come before its own parameters. It may still mention the past length.
pub(super) fn page(
    module: &Module,
    inputs: &[DecoderInput],
    logits: usize,
    lengths: &Lengths,
    sizes: &PagedSizes,
) -> Result<Module> {
    let mut rewriter = Rewriter::new(module, &simplify::RULES);
    let mut parameter = |name: &str, ty: TensorType| {
        let name = name.into();
        rewriter.emit(Op::Parameter { name, ty }, &[])
    };
    let indices = |shape: &[Dim]| TensorType::new(DType::I32, shape);
    let length = parameter("paged length", indices(&[Dim::ONE]))?;
    let table_shape = [Dim::ONE, sizes.table_width.clone()];
    let block_table = parameter("block table", indices(&table_shape))?;
    let state_rows = parameter("state rows", indices(&[2.into()]))?;

    // Each recurrent state has its parameter, its output and its position among the pools.
    let (mut caches, mut states, mut pools) = (Vec::new(), Vec::new(), Vec::new());
    let parameters = module.parameters().iter().zip(module.parameter_types());
    for ((&past, (name, ty)), input) in parameters.zip(inputs) {
        let pool_type = match *input {
            DecoderInput::Cache {
                output,
                axis,
                dtype,
            } => {
                let present = module.outputs()[output];
                let slots = &sizes.blocks * sizes.block_size;
                let dtype = narrow_source(module, present).unwrap_or(dtype);
                let cache = Cache::find(module, [past, present], axis, dtype, lengths)
                    .ok_or_else(|| error!(Unsupported, "{name:?} is not just appended to"))?;
                let (ty, pool) = (
                    TensorType::new(dtype, cache.ty.shape.with(0, slots).0),
                    pools.len(),
                );
                caches.push_mut(Cache { ty, pool, ..cache }).ty.clone()
            }
            DecoderInput::Recurrent { output } => {
                let next = module.outputs()[output];
                ensure!(
                    module.ty(next) == ty && ty.shape.as_constant().is_some(),
                    Unsupported,
                    "the state {name:?} has no fixed size"
                );
                states.push((past, next, pools.len()));
                TensorType::new(ty.dtype, [&sizes.states].into_iter().chain(&ty.shape[..]))
            }
            _ => continue,
        };
        pools.push(parameter(&format!("pool of {name}"), pool_type)?);
    }

    let mut pager = Pager {
        module,
        rewriter,
        lengths,
        sizes,
        length,
        block_table,
        state_rows,
        pools,
    };
    for (value, instruction) in module.iter() {
        let (op, inputs) = pager.rewriter.begin(value);
        let replacement = match &instruction.op {
            Op::Attention(attention)
                if let Some(paged) = pager.attention(value, attention, &caches)? =>
            {
                paged
            }
            _ => pager.rewriter.emit(op, &inputs)?,
        };
        let replacement = match states.iter().find(|state| state.0 == value) {
            Some(&(_, _, pool)) => pager.read_state(pool)?,
            None => replacement,
        };
        pager.rewriter.end(value, replacement);
    }

    let mut outputs = pager.pools.clone();
    for cache in &caches {
        outputs[cache.pool] = pager.write_cache(cache)?;
    }
    for (_, next, pool) in states {
        outputs[pool] = pager.write_state(pool, next)?;
    }
    outputs.insert(0, pager.copy(module.outputs()[logits]));
    pager.rewriter.finish(&outputs)
}

/// What a value is a view of, and the steps from there. Casts between `f32` and the pool's type
/// are looked through, since the pool rounds as they do.
fn beneath_views(module: &Module, mut value: ValueId, pool: DType) -> (ValueId, Vec<Op>) {
    let (mut steps, dtypes) = (Vec::new(), [pool, DType::F32]);
    while let (op, &[input]) = (&module[value].op, &module[value].inputs[..])
        && (op.is_view()
            || matches!(op, Op::Elementwise(Cast(_))) && dtypes.contains(&module.ty(input).dtype))
    {
        steps.insert(0, op.clone());
        value = input;
    }
    (value, steps)
}

/// The 16-bit type that a value was widened from, if attention has that type. A model that computes in 16 bits may still take and give
/// its cache as `f32`, and the pool then loses nothing by being narrow.
fn narrow_source(module: &Module, mut value: ValueId) -> Option<DType> {
    while module[value].op.is_view() {
        value = module[value].inputs[0];
    }
    let is_widened = module[value].op == Cast(DType::F32).into();
    let source = is_widened.then(|| module.ty(module[value].inputs[0]).dtype)?;
    let attends_in_it = module.iter().any(|(value, instruction)| {
        matches!(instruction.op, Op::Attention(_)) && module.ty(value).dtype == source
    });
    (source.bits() == 16 && attends_in_it).then_some(source)
}

fn layout_after(module: &Module, base: ValueId, steps: &[Op]) -> Option<Layout> {
    let whole = Layout::contiguous(&module.ty(base).shape);
    (steps.iter().filter(|op| op.is_view())).try_fold(whole, |layout, view| layout.view(view))
}

impl Cache {
    /// The cache, if its output is its parameter followed by one row for each new token.
    fn find(
        module: &Module,
        [past, present]: [ValueId; 2],
        axis: usize,
        dtype: DType,
        lengths: &Lengths,
    ) -> Option<Self> {
        let ty = module.ty(present);
        let (base, steps) = beneath_views(module, present, dtype);
        let is_past = |value: ValueId| {
            let (source, steps) = beneath_views(module, value, dtype);
            source == past && !steps.iter().any(Op::is_view)
        };
        let is_appended = module[base].op == Op::Concat { axis }
            && is_past(module[base].inputs[0])
            && !steps.iter().any(Op::is_view);
        if ty.shape.get(axis) != Some(&lengths.total()) || !(is_appended || lengths.past == 0) {
            return None;
        }
        let others = (0..ty.rank()).filter(|&other| other != axis);
        let order = Vec::from_iter([axis].into_iter().chain(others));
        let [positions, heads @ .., features] = &permuted(&ty.shape, &order)[..] else {
            return None;
        };
        let shape = [positions.clone(), heads.iter().product(), features.clone()];
        shape[1].as_constant().and(shape[2].as_constant())?;
        let layout = layout_after(module, base, &steps)?;
        Some(Self {
            layout: layout.transpose(&order).reshape(&shape)?,
            ty: TensorType::new(dtype, shape),
            pool: 0,
            base,
            steps,
            order,
        })
    }

    /// The heads that a `[.., positions, features]` operand reads, if it has each in turn, perhaps
    /// repeated. It may read all of them, or half if keys and values are stacked.
    fn heads_of(&self, module: &Module, operand: ValueId) -> Option<CacheRead<'_>> {
        let ty = module.ty(operand);
        let (base, steps) = beneath_views(module, operand, self.ty.dtype);
        if base != self.base || ty.dtype != self.ty.dtype {
            return None;
        }
        let (outer, matrix) = ty.shape.split_at(ty.rank() - 2);
        let count = outer.iter().product::<Dim>();
        let shape = [std::slice::from_ref(&count), matrix].concat();
        let actual = layout_after(module, base, &steps)?.reshape(&shape)?;

        let all = self.ty.shape[1].as_constant()?;
        let read = |(start, length): (i64, i64)| {
            let heads = Slice::run(1, start, length);
            let Layout { offset, mut axes } = self.layout.slice(&heads)?.transpose(&[1, 0, 2]);
            let (size, stride) = (count.div_exact(&length.into())?, Dim::ZERO);
            axes[0].push(Mode { size, stride });
            (Layout::new(offset, axes) == actual).then_some(CacheRead { cache: self, heads })
        };
        let choices = [(0, all), (0, all / 2), (all / 2, all / 2)];
        (choices.into_iter().filter(|&(_, length)| length > 0)).find_map(read)
    }
}

impl Pager<'_> {
    fn copy(&self, original: ValueId) -> ValueId {
        self.rewriter.replacements_of(&[original])[0]
    }

    /// The pool once it has the new rows. CSE makes every call give the same value.
    fn write_cache(&mut self, cache: &Cache) -> Result<ValueId> {
        let base = &self.module[cache.base];
        let mut rows = match self.lengths.past == 0 {
            true => self.copy(cache.base),
            false => {
                let parts = self.rewriter.replacements_of(&base.inputs[1..]);
                self.rewriter.emit(base.op.clone(), &parts)?
            }
        };
        for view in cache.steps.iter().filter(|op| op.is_view()) {
            rows = self.rewriter.emit(view.clone(), &[rows])?;
        }
        let rows = self.rewriter.cast(rows, cache.ty.dtype)?;
        let rows = self.rewriter.transpose(rows, &cache.order)?;
        let rows = (self.rewriter).reshape(rows, &cache.ty.shape.with(0, &self.lengths.new))?;
        let operands = [self.pools[cache.pool], self.new_slots()?, rows];
        self.rewriter.emit(Op::ScatterInPlace, &operands)
    }

    fn new_slots(&mut self) -> Result<ValueId> {
        let (rewriter, block_size) = (&mut self.rewriter, self.sizes.block_size);
        let positions = new_positions(rewriter, self.lengths)?;
        let positions = rewriter.cast(positions, DType::I32)?;
        let entries = rewriter.with_scalar(ShiftRight, positions, block_size.ilog2().into())?;
        let offsets = rewriter.with_scalar(And, positions, (block_size - 1) as f64)?;
        let width = std::slice::from_ref(&self.sizes.table_width);
        let table = rewriter.reshape(self.block_table, width)?;
        let blocks = rewriter.emit(Op::Gather { axis: 0 }, &[table, entries])?;
        let starts = rewriter.with_scalar(Mul, blocks, block_size as f64)?;
        rewriter.emit(Add, &[starts, offsets])
    }

    fn read_cache(&mut self, read: CacheRead<'_>) -> Result<ValueId> {
        let pool = self.write_cache(read.cache)?;
        self.rewriter.emit(Op::Slice(read.heads), &[pool])
    }

    fn state_row(&mut self, which: i64) -> Result<ValueId> {
        (self.rewriter).emit(Op::Slice(Slice::run(0, which, 1)), &[self.state_rows])
    }

    fn read_state(&mut self, pool: usize) -> Result<ValueId> {
        let (pool, row) = (self.pools[pool], self.state_row(0)?);
        let state = self.rewriter.emit(Op::Gather { axis: 0 }, &[pool, row])?;
        (self.rewriter).reshape(state, &self.rewriter.shape(pool)[1..])
    }

    fn write_state(&mut self, pool: usize, next: ValueId) -> Result<ValueId> {
        let (pool, row) = (self.pools[pool], self.state_row(1)?);
        let shape = self.rewriter.shape(pool).with(0, 1);
        let next = self.rewriter.reshape(self.copy(next), &shape)?;
        self.rewriter.emit(Op::ScatterInPlace, &[pool, row, next])
    }

    /// The paged form of an attention whose keys and values are caches.
    fn attention(
        &mut self,
        value: ValueId,
        attention: &Attention,
        caches: &[Cache],
    ) -> Result<Option<ValueId>> {
        let (module, inputs) = (self.module, &self.module[value].inputs);
        let read = |operand| (caches.iter()).find_map(|cache| cache.heads_of(module, operand));
        need!(let [Some(keys), Some(values)] = [inputs[1], inputs[2]].map(read));
        need!(keys.heads.length == values.heads.length);

        // A fixed number of rows may be heads that share their keys, as they are in decode.
        let query = &module.ty(inputs[0]).shape;
        let (outer, rows) = (&query[..query.len() - 2], &query[query.len() - 2]);
        let queries = rows.as_constant().map_or(rows.clone(), |_| Dim::ONE);
        need!(let Some(heads) = (outer.iter().product::<Dim>() * rows).div_exact(&queries));
        let by_head = |pager: &mut Self, original: ValueId| {
            let last = &module.ty(original).shape[query.len() - 1];
            let shape = [Dim::ONE, heads.clone(), queries.clone(), last.clone()];
            pager.rewriter.reshape(pager.copy(original), &shape)
        };

        let total = self.lengths.total();
        let band = match inputs.get(3) {
            Some(&mask) => find_band(module, mask, &queries, &total),
            None => Some(Band::default()),
        };
        // With no past, the original reads just the new rows, and needs no padded bias.
        need!(band.is_some() || self.lengths.past != 0);
        let mut operands = vec![
            by_head(self, inputs[0])?,
            self.read_cache(keys)?,
            self.read_cache(values)?,
            self.block_table,
            self.length,
        ];
        if band.is_none() {
            let bias = by_head(self, inputs[3])?;
            let mut padding = vec![Padding::NONE; 4];
            padding[3].after = &self.sizes.table_width * self.sizes.block_size - total;
            let value = Scalar::from_f64(self.rewriter.ty(bias).dtype, 0.0);
            operands.push(self.rewriter.emit(Op::Pad { padding, value }, &[bias])?);
        }
        if let Some(&sinks) = inputs.get(4) {
            operands.push(by_head(self, sinks)?);
        }
        let Band { causal, window } = band.unwrap_or_default();
        let paged = Op::PagedAttention(PagedAttention {
            scale: attention.scale,
            softcap: attention.softcap,
            block_size: self.sizes.block_size,
            causal,
            window,
            has_bias: band.is_none(),
            has_sinks: inputs.len() > 4,
        });
        let result = self.rewriter.emit(paged, &operands)?;
        (self.rewriter.reshape(result, &module.ty(value).shape)).map(Some)
    }
}
