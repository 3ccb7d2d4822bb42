//! The vocabulary by itself: formulas are traced, and the reference evaluator runs the module.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use tachylite_frontend::{
    Iteration, PadMode, Pool, Scores, Tracer, Value, WindowOptions, padding_of, trace_into,
};
use tachylite_ir::{
    DType, Dim, ErrorKind, HostContext, HostKernel, InputAxis, Module, Op, Origin, Reduction,
    Result, Stage, Symbol, Tensor, TensorType,
};

fn counting(shape: &[usize]) -> Tensor {
    let count = shape.iter().product::<usize>();
    Tensor::new(
        shape,
        Vec::from_iter((0..count).map(|number| number as f32)),
    )
    .unwrap()
}

/// Traces a formula of one input, with that input as the hint for each of its sizes.
fn stage(
    hint: &Tensor,
    formula: impl for<'a> FnOnce(Value<'a>) -> Result<Value<'a>>,
) -> Result<Stage> {
    let tracer = Tracer::new("main")?;
    let result = formula(tracer.input("x", hint, &vec![InputAxis::Dynamic; hint.shape().len()]));
    tracer.finish(&[tracer.check().and(result)?.id])
}

/// The elements of the result, unless the stage's guards refuse the input.
fn run(stage: &Stage, input: &Tensor) -> Option<Vec<f64>> {
    let sizes = stage.signature.bind(std::slice::from_ref(input)).unwrap()?;
    let outputs = tachylite_ref::run(&stage.module, std::slice::from_ref(input), &sizes);
    Some(outputs.unwrap()[0].to_f64_vec())
}

#[track_caller]
fn check(
    shape: &[usize],
    formula: impl for<'a> FnOnce(Value<'a>) -> Result<Value<'a>>,
    wanted: &[f64],
) {
    let input = counting(shape);
    assert_eq!(
        run(&stage(&input, formula).unwrap(), &input).unwrap(),
        wanted
    );
}

/// Traces a formula of `f32[s0, s1]` without hints, and gives the module whatever came of it.
fn unhinted(formula: impl for<'a> FnOnce(Value<'a>) -> Result<Value<'a>>) -> (Module, Result<()>) {
    let mut module = Module::new("main");
    let x = module
        .parameter("x", TensorType::new(DType::F32, [Symbol(0), Symbol(1)]))
        .unwrap();
    let origin = Origin {
        operator: "formula".into(),
        name: "".into(),
    };
    let result = trace_into(&mut module, &origin, &[x], |_, inputs| formula(inputs[0]));
    let added = module.iter().skip(1);
    assert!(
        added
            .into_iter()
            .all(|(_, instruction)| instruction.origin.as_ref() == Some(&origin))
    );
    (module, result.map(drop))
}

fn primitives(module: &Module) -> Vec<&str> {
    module
        .iter()
        .map(|(_, instruction)| instruction.op.name())
        .collect()
}

#[test]
fn arithmetic_broadcasts_and_numbers_take_the_tensors_type() {
    check(
        &[2],
        |x| Ok(x.unsqueeze(1) * 10 + x + 0.5),
        &[0.5, 1.5, 10.5, 11.5],
    );
    check(
        &[3],
        |x| Ok((x.cast(DType::I32) - 2).modulo(3)),
        &[1.0, 2.0, 0.0],
    );
}

#[test]
fn the_first_failure_sticks() {
    let formula = stage(&counting(&[2, 3]), |x| {
        Ok((x + x.transposed()).softmax().slice(7, 0, 1))
    });
    let error = formula.err().unwrap();
    assert_eq!(
        error.to_string(),
        "the shapes do not broadcast: f32[2, 3], f32[3, 2]"
    );
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn with_hints_an_answer_becomes_a_guard() {
    let first_four = stage(&counting(&[6]), |x| {
        x.slice_clamped(0, &0.into(), &4.into(), 1)
    })
    .unwrap();
    assert_eq!(
        run(&first_four, &counting(&[9])).unwrap(),
        [0.0, 1.0, 2.0, 3.0]
    );
    assert_eq!(run(&first_four, &counting(&[3])), None);

    let pairs = stage(&counting(&[6]), |x| {
        Ok(x.reshape_inferring(&[None, Some(2.into())])?.sum(1))
    })
    .unwrap();
    assert_eq!(run(&pairs, &counting(&[4])).unwrap(), [1.0, 5.0]);
    assert_eq!(run(&pairs, &counting(&[5])), None);
}

#[test]
fn without_hints_only_the_form_of_a_size_counts() {
    let (_, outcome) = unhinted(|x| {
        let (tracer, [rows, columns]) = (x.tracer, x.sizes()?);
        assert!(tracer.less(&rows, &rows + &columns + 1) && !tracer.less(&rows, 0));
        assert!(tracer.equal(&rows * 2, &rows + &rows) && !tracer.equal(&rows, &columns));
        assert!(tracer.less_or(&rows, &columns, true) && !tracer.less_or(&rows, &columns, false));
        tracer.check().unwrap();
        tracer.less(&rows, &columns);
        Ok(x)
    });
    let error = outcome.unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot tell whether the size s0 is less than s1"
    );
    assert_eq!(error.kind(), ErrorKind::InvalidModel);
}

#[test]
fn tracing_into_a_module_adds_what_the_result_needs_or_nothing() {
    let (module, _) = unhinted(|x| Ok([x.exp(), x.sin()][1]));
    assert_eq!(primitives(&module), ["parameter", "sin"]);
    let (module, _) = unhinted(|x| Ok(x.cast(DType::F32)));
    assert_eq!(primitives(&module), ["parameter", "reshape"]);
    let (module, outcome) = unhinted(|x| Ok(x.exp() + x.transposed()));
    assert_eq!(
        (primitives(&module), outcome.is_err()),
        (vec!["parameter"], true)
    );
}

#[test]
fn sizes_are_followed_through_tensors_but_data_breaks_the_graph() {
    let traced = stage(&counting(&[3, 4]), |x| {
        let sizes = x.tracer.vector(DType::I64, &x.shape());
        assert_eq!(
            (sizes.reverse(0) * 2).to_dims()?,
            [x.dim(1) * 2, x.dim(0) * 2]
        );
        assert!(x.sum(0).to_ints().is_err() && x.tracer.has_graph_break());
        x.tracer.recover();
        Ok(x)
    });
    assert_eq!(primitives(&traced.unwrap().module), ["parameter"]);
}

#[test]
fn slices_follow_python() {
    check(
        &[5],
        |x| x.slice_clamped(0, &(-2).into(), &i64::MAX.into(), 1),
        &[3.0, 4.0],
    );
    check(
        &[5],
        |x| x.slice_clamped(0, &9.into(), &(-9).into(), -2),
        &[4.0, 2.0, 0.0],
    );
    check(&[5], |x| x.slice_clamped(0, &3.into(), &1.into(), 1), &[]);
}

#[test]
fn negative_padding_cuts_before_anything_is_added() {
    check(
        &[3],
        |x| Ok(x.pad_axis(0, (-1).into(), Dim::ONE, 9.0)),
        &[1.0, 2.0, 9.0],
    );
    check(
        &[4],
        |x| x.pad_from_self(&[padding_of((-1, 2))], PadMode::Wrap),
        &[1.0, 2.0, 3.0, 1.0, 2.0],
    );
}

#[test]
fn a_pool_may_round_up_and_count_its_padding() {
    fn average(x: Value, ceil_mode: bool, counts_padding: bool) -> Result<Value> {
        let options = WindowOptions {
            strides: Some(vec![2]),
            dilations: None,
            padding: Some(vec![(1, 0)]),
        };
        let pool = Pool::new(options.windows(&[2])?).rounded_up(x, ceil_mode);
        Ok(pool.average(x + 1, counts_padding))
    }
    check(&[4], |x| average(x, false, false), &[1.0, 2.5]);
    check(&[4], |x| average(x, true, true), &[0.5, 2.5, 4.0]);
}

#[test]
fn a_scattered_mean_counts_the_row_itself() {
    check(
        &[3],
        |x| {
            let indices = x.tracer.constant(Tensor::vector([2, -1]));
            Ok(x.put(
                0,
                indices,
                x.tracer.number(DType::F32, 5.0),
                Some(Reduction::Mean),
            ))
        },
        &[0.0, 1.0, 4.0],
    );
}

#[test]
fn attention_is_one_primitive_even_with_sinks() {
    fn attend(x: Value, has_sink: bool) -> Result<Value> {
        let mut scores = Scores::new(x, x, Some(0.0))?;
        scores.sink = has_sink.then(|| x.tracer.number(DType::F32, 0.0));
        Ok(scores.attend(x))
    }
    let input = counting(&[1, 1, 3, 1]);
    // A sink takes as much weight as each of the three keys.
    for (has_sink, mean) in [(false, 1.0), (true, 0.75)] {
        let stage = stage(&input, |x| attend(x, has_sink)).unwrap();
        assert!(primitives(&stage.module).contains(&"attention"));
        assert_eq!(run(&stage, &input).unwrap(), [mean; 3]);
    }
}

#[test]
fn a_scan_of_any_length_is_a_loop() {
    let sums = stage(&counting(&[3]), |x| {
        let zero = x.tracer.number(DType::F32, 0.0);
        let end = x.tracer.scan(&x.dim(0), vec![zero], |number, state| {
            let sum = state[0] + x.gather(0, number);
            Ok(Iteration {
                state: vec![sum],
                results: vec![sum],
            })
        })?;
        Ok(end.results[0])
    })
    .unwrap();
    assert!(
        sums.module
            .iter()
            .any(|(_, instruction)| matches!(instruction.op, Op::Loop { .. }))
    );
    let wanted = (0..40).map(|last| f64::from(last * (last + 1) / 2));
    assert_eq!(
        run(&sums, &counting(&[40])).unwrap(),
        Vec::from_iter(wanted)
    );
}

#[test]
fn an_impure_kernel_runs_once_for_each_step() {
    struct Counter(AtomicU8);

    impl HostKernel for Counter {
        fn name(&self) -> &str {
            "counter"
        }

        fn is_pure(&self) -> bool {
            false
        }

        fn run(&self, _: &[Tensor], _: &HostContext<'_>) -> Result<Vec<Tensor>> {
            Ok(vec![Tensor::scalar(self.0.fetch_add(1, Ordering::Relaxed))])
        }
    }

    let counter = Arc::new(Counter(AtomicU8::new(0)));
    let counts = stage(&counting(&[3]), |x| {
        let ty = [TensorType::new(DType::U8, [0; 0])];
        let end = x.tracer.scan(&x.dim(0), Vec::new(), |_, state| {
            let results = x.tracer.call(counter.clone(), &[], &ty);
            Ok(Iteration { state, results })
        })?;
        Ok(end.results[0])
    });
    let counts = run(&counts.unwrap(), &counting(&[3])).unwrap();
    assert_eq!(counts, [0.0, 1.0, 2.0]);
    assert_eq!(counter.0.load(Ordering::Relaxed), 3);
}
