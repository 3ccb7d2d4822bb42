//! Which inputs a specialised module goes on to serve.

use tachylite_ir::{Builder, Dim, InputAxis, Op, ScalarOp, Stage, Tensor, ValueId, verify};

fn vectors(lengths: &[usize]) -> Vec<Tensor> {
    let vector = |&length: &usize| Tensor::vector(vec![0_f32; length]);
    lengths.iter().map(vector).collect()
}

/// Specialises for vectors of the given lengths, letting `ask` question their sizes.
fn specialize(
    lengths: &[usize],
    axis: InputAxis<'_>,
    ask: impl FnOnce(&mut Builder<'_>, &[ValueId], &[Dim]),
) -> Stage {
    let arguments = vectors(lengths);
    let mut builder = Builder::new("main");
    let inputs: Vec<_> = (arguments.iter().enumerate())
        .map(|(index, argument)| builder.input(&format!("x{index}"), argument, &[axis]))
        .collect::<Result<_, _>>()
        .unwrap();
    let size = |&input: &ValueId| builder.module().ty(input).shape[0].clone();
    let sizes: Vec<_> = inputs.iter().map(size).collect();
    ask(&mut builder, &inputs, &sizes);
    let stage = builder.finish(&inputs).unwrap();
    verify(&stage.module).unwrap();
    assert!(serves(&stage, lengths));
    stage
}

fn serves(stage: &Stage, lengths: &[usize]) -> bool {
    stage.signature.bind(&vectors(lengths)).unwrap().is_some()
}

#[test]
fn sizes_zero_and_one_are_constants() {
    let stage = specialize(&[1, 5], InputAxis::Dynamic, |_, _, _| {});
    assert_eq!(stage.signature.to_string(), "(f32[1], f32[s0]) if s0 >= 2");
    assert!(serves(&stage, &[1, 900]));
    assert!(!serves(&stage, &[2, 5]) && !serves(&stage, &[1, 1]));
}

#[test]
fn a_name_is_shared_only_while_sizes_agree() {
    let shared = specialize(&[4, 4], InputAxis::Named("n"), |_, _, _| {});
    assert!(serves(&shared, &[6, 6]) && !serves(&shared, &[6, 7]));
    let apart = specialize(&[4, 5], InputAxis::Named("n"), |_, _, _| {});
    assert!(serves(&apart, &[6, 6]) && serves(&apart, &[6, 7]));
}

#[test]
fn an_equality_makes_dims_the_same() {
    let stage = specialize(&[7, 3, 4], InputAxis::Dynamic, |builder, inputs, sizes| {
        let joined = builder.add(Op::Concat { axis: 0 }, &inputs[1..]).unwrap();
        assert!(builder.add(ScalarOp::Add, &[inputs[0], joined]).is_err());
        assert!(builder.equal(&sizes[0], &(&sizes[1] + &sizes[2])).unwrap());
        let sum = builder.add(ScalarOp::Add, &[inputs[0], joined]).unwrap();
        assert_eq!(builder.module().ty(sum).to_string(), "f32[s1 + s2]");
    });
    assert!(serves(&stage, &[12, 10, 2]) && !serves(&stage, &[13, 10, 2]));
}

#[test]
fn halving_and_doubling_serves_every_even_size() {
    let stage = specialize(&[8], InputAxis::Dynamic, |builder, _, sizes| {
        let restored = sizes[0].div_floor(2) * 2;
        assert!(builder.equal(&sizes[0], &restored).unwrap());
        assert_eq!(builder.resolve(&sizes[0]), builder.resolve(&restored));
    });
    assert!(serves(&stage, &[30]) && !serves(&stage, &[31]));
}

#[test]
fn an_unsolvable_equality_pins_a_size() {
    let stage = specialize(&[4, 6], InputAxis::Dynamic, |builder, _, sizes| {
        assert!(builder.equal(&(&sizes[0] * &sizes[1]), &24.into()).unwrap());
    });
    assert!(!serves(&stage, &[4, 7]) && !serves(&stage, &[5, 6]));
}

#[test]
fn comparisons_guard_either_answer() {
    let stage = specialize(&[5], InputAxis::Dynamic, |builder, _, sizes| {
        assert!(builder.less(&sizes[0], &9.into()).unwrap());
        assert!(!builder.less(&sizes[0], &4.into()).unwrap());
        assert!(!builder.equal(&sizes[0], &7.into()).unwrap());
    });
    let served: Vec<_> = (0..12).filter(|&size| serves(&stage, &[size])).collect();
    assert_eq!(served, [4, 5, 6, 8]);
}

#[test]
fn extents_read_from_an_input_are_symbols() {
    let shape = Tensor::vector([6_i64, -1]);
    let mut builder = Builder::new("main");
    let input = builder
        .input("shape", &shape, &[InputAxis::Static])
        .unwrap();
    builder.input_extents(input).unwrap();
    let signature = builder.finish(&[input]).unwrap().signature;
    let bind = |shape: [i64; 2]| signature.bind(&[Tensor::vector(shape)]).unwrap();
    assert_eq!(bind([9, -1]).unwrap().0, [9]);
    assert_eq!(bind([9, 3]), None);
}

#[test]
fn a_mask_of_ones_is_guarded_and_saved() {
    let masks = [[1_i64, 1, 1], [1, 1, 0], [2, 2, 2]].map(Tensor::vector);
    for (hint, served) in [(0, [true, false, false]), (1, [false, true, true])] {
        let mut builder = Builder::new("main");
        let input = builder
            .input("mask", &masks[hint], &[InputAxis::Dynamic])
            .unwrap();
        assert_eq!(builder.input_is_all_ones(input).unwrap(), served[0]);
        let (text, elements) = builder.finish(&[input]).unwrap().to_text().unwrap();
        let signature = Stage::from_text(&text, elements).unwrap().signature;
        let serves = |mask| signature.bind(&[mask]).unwrap().is_some();
        assert_eq!(masks.clone().map(serves), served);
    }
}
