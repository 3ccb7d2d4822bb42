//! Any bytes as an ONNX model: it is refused, or it imports as valid IR that runs.

#![no_main]

use std::collections::BTreeSet;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tachylite_fuzz::{accepted, assert_text_is_faithful, protobuf};
use tachylite_ir::{Argument, DType, Module, Op, Scalar, Sizes, Tensor, verify};
use tachylite_onnx::{Container, Extent, Files, Graph, HostValue, Port};

/// A valid model may take any time and memory to run, so only small ones are.
const MOST_ELEMENTS: usize = 1 << 10;
const MOST_INSTRUCTIONS: usize = 200;
const MOST_STAGES: usize = 4;

fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
    protobuf::mutate(buffer, length, most, seed, fuzzer_mutate)
});

fuzz_target!(|bytes: &[u8]| {
    import(bytes);
});

fn import(bytes: &[u8]) -> Option<()> {
    let files = Files {
        model: bytes.to_vec().into(),
        ..Files::default()
    };
    let graph = accepted(Graph::read(files, None, &Default::default()))?;
    let mut inputs = arguments(&graph, &mut Rng::with_seed(bytes.len() as u64))?;
    let mut source = graph.source(BTreeSet::new());
    for _ in 0..MOST_STAGES {
        let erased = Vec::from_iter(inputs.iter().map(|input| input as &dyn Argument));
        let stage = accepted(source.specialize(&erased))?;
        let sizes = stage.signature.bind(&inputs).expect("the inputs are known");
        let sizes = sizes.expect("a plan serves the inputs that it was made for");
        verify(&stage.module).expect("the importer writes valid IR");
        if !is_small(&stage.module, &sizes) {
            return None;
        }
        assert_text_is_faithful(&stage.module);
        inputs = accepted(tachylite_ref::run(&stage.module, &inputs, &sizes))?;
        source = stage.rest?;
    }
    Some(())
}

fn is_small(module: &Module, sizes: &Sizes) -> bool {
    let mut instructions = module.iter().map(|(_, instruction)| instruction);
    module.len() <= MOST_INSTRUCTIONS
        && instructions.all(|instruction| {
            let mut shapes = (instruction.ty.tensors().iter()).map(|ty| ty.shape.evaluate(sizes));
            !matches!(instruction.op, Op::Loop { .. })
                && shapes.all(|shape| shape.is_ok_and(|shape| fits(&shape)))
        })
}

fn fits(shape: &[usize]) -> bool {
    let volume = (shape.iter()).fold(1_usize, |volume, &size| volume.saturating_mul(size.max(1)));
    volume <= MOST_ELEMENTS
}

fn arguments(graph: &Graph, random: &mut Rng) -> Option<Vec<Tensor>> {
    let tensors = graph.inputs().iter().map(|port| tensor(port, random));
    let mut tensors: Vec<_> = tensors.collect::<Option<_>>()?;
    if !graph.is_plain() {
        let wrap = |(tensor, port): (Tensor, &Port)| {
            let sequences = (port.containers.iter()).filter(|kind| **kind == Container::Sequence);
            sequences.fold(HostValue::Tensor(tensor), |inner, _| {
                HostValue::Sequence(vec![inner])
            })
        };
        let data = Vec::from_iter(tensors.into_iter().zip(graph.inputs()).map(wrap));
        tensors = accepted(graph.flatten(&data))?;
    }
    tensors.extend(graph.takes_seed().then(|| Tensor::scalar(0_u32)));
    Some(tensors)
}

fn tensor(port: &Port, random: &mut Rng) -> Option<Tensor> {
    let size = |extent: &Extent| match extent {
        Extent::Fixed(size) => *size,
        Extent::Named(_) | Extent::Unknown => random.usize(..5),
    };
    let shape = Vec::from_iter(port.shape.iter().flatten().map(size));
    let count = fits(&shape).then(|| shape.iter().product())?;
    let dtype = port.dtype.unwrap_or(DType::F32);
    if dtype == DType::String {
        return Tensor::from_strings(shape, ["a b", "", "1"].iter().cycle().take(count)).ok();
    }
    let mut bytes = Vec::new();
    for _ in 0..count {
        let bits = match dtype.is_storage() {
            true => random.u64(..4),
            false => Scalar::from_i64(dtype, random.i64(-1..5)).bits(),
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.bytes_for(1)]);
    }
    Tensor::from_bytes(dtype, shape, &bytes).ok()
}
