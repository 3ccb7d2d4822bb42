//! Shape inference for the outputs whose file says too little about them.
//!
//! Tracing knows every shape, but only under guards: a slice of five rows has five only if there are
//! as many. So the model is traced at several sizes, and a fact counts if all the traces agree on it.

use tachylite_ir::{Argument, Dim, Module, Source, TensorType};

use crate::arguments::Placeholder;
use crate::{Extent, Port};

/// What every dynamic axis is, in turn. A model refuses those that are too small or too large for it.
const TRIAL_SIZES: [usize; 3] = [2, 64, 256];

/// A size of 0 or 1 is traced as a constant, even if it would grow, as the frames of a sound do. So such a
/// size has to hold at this one too.
const LONG_TRIAL: usize = 1 << 16;

/// The outputs, with whatever tracing adds to what they declare.
pub(super) fn infer(source: &dyn Source, inputs: &[Port], outputs: &[Port]) -> Vec<Port> {
    let is_fixed = |port: &Port| Placeholder::new(port, None).is_some();
    let (sizes, least) = match (outputs.iter().all(is_fixed), inputs.iter().all(is_fixed)) {
        (true, _) => return outputs.to_vec(),
        (_, true) => (&TRIAL_SIZES[..1], 1),
        _ => (&TRIAL_SIZES[..], 2),
    };
    let mut traces = Vec::from_iter(sizes.iter().filter_map(|&size| trace(source, inputs, size)));
    if traces.len() < least {
        return outputs.to_vec();
    }
    let inferred = refine_all(&traces, inputs, outputs);
    let small_sizes = |ports: &[Port]| {
        let axes = ports
            .iter()
            .flat_map(|port| port.shape().unwrap_or_default());
        axes.filter(|axis| matches!(axis, Extent::Fixed(0 | 1)))
            .count()
    };
    if sizes.len() == 1 || small_sizes(&inferred) == small_sizes(outputs) {
        return inferred;
    }
    traces.extend(trace(source, inputs, LONG_TRIAL));
    refine_all(&traces, inputs, outputs)
}

fn refine_all(traces: &[Module], inputs: &[Port], outputs: &[Port]) -> Vec<Port> {
    let refine = |(position, declared): (usize, &Port)| {
        let types = traces.iter().map(|module| {
            let ty = module.ty(module.outputs()[position]);
            (ty.dtype, extents(ty, module, inputs))
        });
        let (dtypes, shapes): (Vec<_>, Vec<_>) = types.unzip();
        let shape = match (declared.shape(), agreed(&shapes)) {
            (Some(declared), Some(inferred)) if declared.len() == inferred.len() => {
                Some(declared.iter().zip(inferred).map(refined).collect())
            }
            (declared, inferred) => declared.map(<[_]>::to_vec).or(inferred),
        };
        Port {
            dtype: declared.dtype.or(Some(dtypes[0])),
            shape,
            ..declared.clone()
        }
    };
    outputs.iter().enumerate().map(refine).collect()
}

/// The whole model as a module, unless it refuses the size or a shape depends on data.
fn trace(source: &dyn Source, inputs: &[Port], size: usize) -> Option<Module> {
    let placeholders = inputs.iter().map(|port| Placeholder::new(port, Some(size)));
    let placeholders: Vec<_> = placeholders.collect::<Option<_>>()?;
    let arguments = Vec::from_iter(placeholders.iter().map(|input| input as &dyn Argument));
    let stage = source.specialize(&arguments).ok()?;
    stage.rest.is_none().then_some(stage.module)
}

/// A dim that is also an axis of an input takes that axis's name.
fn extents(ty: &TensorType, module: &Module, inputs: &[Port]) -> Vec<Extent> {
    let extent = |dim: &Dim| {
        let parameters = module.parameter_types().zip(inputs);
        let mut axes =
            parameters.flat_map(|((_, ty), port)| ty.shape.iter().zip(port.shape().unwrap_or(&[])));
        match dim.as_constant() {
            Some(size) => Extent::Fixed(size as usize),
            None => (axes.find(|&(other, extent)| other == dim && *extent != Extent::Unknown))
                .map_or(Extent::Unknown, |(_, extent)| extent.clone()),
        }
    };
    ty.shape.iter().map(extent).collect()
}

fn agreed(shapes: &[Vec<Extent>]) -> Option<Vec<Extent>> {
    let (first, others) = shapes.split_first()?;
    let axis = |(axis, extent): (usize, &Extent)| match others
        .iter()
        .all(|other| other[axis] == *extent)
    {
        true => extent.clone(),
        false => Extent::Unknown,
    };
    (others.iter().all(|other| other.len() == first.len()))
        .then(|| first.iter().enumerate().map(axis).collect())
}

/// A size says more than a name, and the file's own word stands where it says as much.
fn refined((declared, inferred): (&Extent, Extent)) -> Extent {
    match (declared, &inferred) {
        (Extent::Unknown, _) | (Extent::Named(_), Extent::Fixed(_)) => inferred,
        _ => declared.clone(),
    }
}
