//! Importing a loop trip by trip. Trips are unrolled until the graph breaks, and the next stage goes on
//! from there.

use tachylite_frontend::{Dependence, GrowingRows, Value};
use tachylite_ir::{DType, Dim, Result, bail, ensure};

use super::{Loop, Trip, items};
use crate::import::{Item, Node};
use crate::model::{Extent, Port};
use crate::operators::sequence::forms;

/// The most trips that are unrolled in one stage.
const TRIPS_PER_STAGE: usize = 64;

impl<'a> Loop<'a, '_> {
    /// Fails unless the model alone shows that all trips fit in this stage, which spares a graph break.
    /// Inside another loop a break would come on every trip, so there sizes may show it too.
    pub(super) fn require_short(&self, start: &Trip<'a>) -> Result<()> {
        let mut progress = self.progress(start);
        for _ in 0..TRIPS_PER_STAGE {
            ensure!(
                progress.proceed.dependence() == Dependence::Constants
                    || !self.node.trips().is_empty(),
                Unsupported,
                "the condition is computed"
            );
            if !self.advance(&mut progress)? {
                return Ok(());
            }
        }
        bail!(Unsupported, "the loop is long")
    }

    pub fn trip_by_trip(&self, start: &Trip<'a>) -> Result<Trip<'a>> {
        let (node, tracer) = (self.node, self.node.tracer);
        let (mut progress, is_resumed) = (self.progress(start), node.saved().is_some());
        for trips in 0.. {
            let should_pause = is_resumed
                && match trips {
                    // A body with a graph break would hand new constants to a new plan at every trip.
                    1 => progress.has_changing_constants(node, &start.carried),
                    2 => self.is_near_limit(&progress)?,
                    _ => false,
                };
            let next = match should_pause || trips == TRIPS_PER_STAGE {
                true => Err(tracer.graph_break()),
                false => self.advance(&mut progress),
            };
            match next {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) if tracer.has_graph_break() => {
                    tracer.recover();
                    return Err(node.graph_break_with(progress.into_state(node, &start.carried)?));
                }
                Err(error) => return Err(error),
            }
        }
        self.finish(progress)
    }

    /// Whether the last trips should go two to a stage. Unrolled, each number of them would need a plan.
    /// A listed sequence needs one for each stage anyway.
    fn is_near_limit(&self, progress: &Progress<'a>) -> Result<bool> {
        let limit = self
            .limit
            .filter(|limit| limit.dependence() != Dependence::Constants);
        let Some(limit) = limit.filter(|_| !progress.carried.iter().any(Item::is_sequence)) else {
            return Ok(false);
        };
        let left = limit.to_dim()? - progress.number.to_dim()?;
        Ok(self.node.tracer.less(left, TRIPS_PER_STAGE))
    }

    /// Where an earlier stage left off, or else the start.
    fn progress(&self, start: &Trip<'a>) -> Progress<'a> {
        let node = self.node;
        if let Some([number, proceed, Item::Sequence(carried), columns @ ..]) =
            node.saved().as_deref()
        {
            let mut scanned =
                Vec::from_iter(columns.chunks(2).map(|saved| Column::restore(node, saved)));
            return Progress {
                number: node.tensor(number),
                proceed: node.tensor(proceed),
                carried: carried.to_vec(),
                appended: scanned.split_off(self.declared.len()),
                scanned,
            };
        }
        Progress {
            number: node.tracer.number(DType::I64, 0.0),
            proceed: start.proceed,
            carried: start.carried.clone(),
            scanned: vec![Column::default(); self.declared.len()],
            appended: vec![Column::default(); self.accumulators],
        }
    }

    /// Makes one more trip, unless the loop is over.
    fn advance(&self, progress: &mut Progress<'a>) -> Result<bool> {
        let is_spent = match self.limit {
            Some(limit) => !self
                .node
                .tracer
                .less(progress.number.to_dim()?, limit.to_dim()?),
            None => false,
        };
        if is_spent || progress.proceed.to_int()? == 0 {
            return Ok(false);
        }
        let trip = (self.body)(progress.number, progress.carried.clone())?;
        (progress.number, progress.proceed, progress.carried) =
            (progress.number + 1, trip.proceed, trip.carried);
        for (column, value) in progress.scanned.iter_mut().zip(trip.scanned) {
            column.recent.push(value.unsqueeze(0).into());
        }
        for (column, members) in progress.appended.iter_mut().zip(trip.appended) {
            column.recent.push(members);
        }
        Ok(true)
    }

    fn finish(&self, progress: Progress<'a>) -> Result<Trip<'a>> {
        let node = self.node;
        let scanned = progress
            .scanned
            .iter()
            .zip(self.declared)
            .map(|(column, port)| {
                Ok(
                    match &[column.earlier_rows()?, node.tensors(&column.recent)].concat()[..] {
                        [] => nothing_scanned(node, port.as_ref()),
                        parts => node.tracer.concat(parts, 0),
                    },
                )
            });
        let appended = progress.appended.iter().map(|column| {
            let mut parts = column.recent.clone();
            if let [elements, layout] = column.earlier_rows()?[..] {
                parts.insert(0, Item::Ragged([elements.id, layout.id]));
            }
            forms::joined(node, &parts)
        });
        Ok(Trip {
            proceed: progress.proceed,
            carried: progress.carried,
            scanned: scanned.collect::<Result<_>>()?,
            appended: appended.collect::<Result<_>>()?,
        })
    }
}

/// What the trips so far have given for a scanned output or a sequence.
#[derive(Clone, Default)]
struct Column<'a> {
    /// From earlier stages: nothing, a scanned output's rows, or a ragged tensor's two parts.
    earlier: Vec<GrowingRows<'a>>,
    /// From each trip since: a row, or a sequence.
    recent: Vec<Item>,
}

impl<'a> Column<'a> {
    fn restore(node: Node<'a>, saved: &[Item]) -> Self {
        let [Item::Sequence(earlier), Item::Sequence(recent)] = saved else {
            return Self::default();
        };
        let rows = |pair: &[Item]| GrowingRows {
            storage: node.tensor(&pair[0]),
            length: node.tensor(&pair[1]),
        };
        Self {
            earlier: earlier.chunks(2).map(rows).collect(),
            recent: recent.to_vec(),
        }
    }

    fn earlier_rows(&self) -> Result<Vec<Value<'a>>> {
        self.earlier.iter().map(|rows| rows.rows()).collect()
    }

    /// The column for the next stage. The recent trips join the earlier ones, if they could be `packed`.
    fn save(mut self, packed: Option<&[Value<'a>]>) -> Result<[Item; 2]> {
        if let Some(packed) = packed {
            let longer = |(position, &more)| match self.earlier.get(position) {
                Some(rows) => GrowingRows::appended(*rows, more),
                None => Ok(GrowingRows::new(more)),
            };
            self.earlier = packed
                .iter()
                .enumerate()
                .map(longer)
                .collect::<Result<_>>()?;
            self.recent.clear();
        }
        self.recent
            .retain(|members| !matches!(members, Item::Sequence(members) if members.is_empty()));
        let earlier = self
            .earlier
            .iter()
            .flat_map(|rows| [rows.storage, rows.length]);
        Ok([items(earlier.collect()), self.recent].map(|list| Item::Sequence(list.into())))
    }
}

/// A loop between two trips.
struct Progress<'a> {
    number: Value<'a>,
    proceed: Value<'a>,
    carried: Vec<Item>,
    scanned: Vec<Column<'a>>,
    appended: Vec<Column<'a>>,
}

/// A carried tensor, and the axes whose sizes are no longer the initial ones.
fn changed_axes<'a>(node: Node<'a>, now: &Item, initial: &Item) -> Option<(Value<'a>, Vec<usize>)> {
    let [Item::Tensor(now), Item::Tensor(initial)] = [now, initial] else {
        return None;
    };
    let (now, initial) = (node.tracer.value(*now), node.tracer.value(*initial).shape());
    Some((
        now,
        (0..now.rank())
            .filter(|&axis| initial.get(axis) != Some(&now.dim(axis)))
            .collect(),
    ))
}

impl<'a> Progress<'a> {
    fn has_changing_constants(&self, node: Node<'a>, initial: &[Item]) -> bool {
        let mut tensors = self
            .carried
            .iter()
            .zip(initial)
            .filter_map(|(now, initial)| changed_axes(node, now, initial));
        tensors.any(|(value, axes)| {
            value.dependence() == Dependence::Constants
                || axes
                    .iter()
                    .any(|&axis| value.dim(axis).as_constant().is_some())
        })
    }

    /// All that changes goes on as data of any size, so that later stages are alike and share plans.
    fn into_state(self, node: Node<'a>, initial: &[Item]) -> Result<Vec<Item>> {
        let carried = self.carried.iter().zip(initial).map(|(now, initial)| {
            changed_axes(node, now, initial)
                .map_or(now.clone(), |(value, axes)| value.mark_dynamic(axes).into())
        });
        let mut state = vec![
            self.number.opaque().into(),
            self.proceed.into(),
            Item::Sequence(carried.collect()),
        ];
        for column in self.scanned {
            let recent = node.tensors(&column.recent);
            let rows = (!recent.is_empty()).then(|| [node.tracer.concat(&recent, 0)]);
            state.extend(column.save(rows.as_ref().map(|rows| &rows[..]))?);
        }
        for column in self.appended {
            let parts = forms::ragged(node, &column.recent);
            state.extend(column.save(parts.as_ref().map(|parts| &parts[..]))?);
        }
        Ok(state)
    }
}

/// The scanned output of a loop that made no trips.
fn nothing_scanned<'a>(node: Node<'a>, port: Option<&Port>) -> Value<'a> {
    let extents = port
        .and_then(|port| port.shape.as_deref())
        .unwrap_or_default();
    let sizes = extents.iter().map(|extent| match extent {
        Extent::Fixed(size) => Dim::from(*size),
        _ => Dim::ZERO,
    });
    let dtype = port.and_then(|port| port.dtype).unwrap_or(DType::F32);
    node.tracer
        .zeros(dtype, &Vec::from_iter([Dim::ZERO].into_iter().chain(sizes)))
}
