//! Recurrent layers and scans that are too long to unroll.

use tachylite::{Options, Session, Target, Tensor, Value};
use tachylite_tests::onnx_file::{graph, node, open_model};

use super::{assert_model_gives, tensor};

/// With ones for its input and weights, the layer counts its steps.
#[test]
fn a_recurrent_layers_memory_traffic_is_linear_in_its_steps() {
    let traffic = |activation: &str, steps: usize| {
        let one = tensor(&[1, 1, 1], &[1.0_f32]);
        let inputs = [tensor(&[steps, 1, 1], &vec![1.0_f32; steps]), one];
        let layer = node("RNN", "a,b,b", "y").texts("activations", &[activation]);
        let model = open_model([layer], 17, &inputs);
        let counts = Vec::from_iter((1..=steps).map(|step| step as f32));
        assert_model_gives(&model, &inputs, &tensor(&[steps, 1, 1, 1], &counts));

        let session = Session::new(&model, &Options::new().targets([Target::cpu()])).unwrap();
        let kernels = session.profile(&inputs.map(Value::from)).unwrap();
        kernels.iter().map(|kernel| kernel.bytes).sum::<u64>()
    };
    // The CPU has a kernel for the first, and runs the second as a loop.
    for activation in ["Relu", "Affine"] {
        let (short, long) = (traffic(activation, 300), traffic(activation, 900));
        assert!(2 * long < 7 * short, "{short} bytes, and then {long}");
    }
}

#[test]
fn a_recurrent_layer_is_one_kernel_on_cpu_unless_it_is_of_f64() {
    let kernels = |inputs: [Tensor; 2]| {
        let model = open_model([node("LSTM", "a,b,b", "y")], 17, &inputs);
        let session = Session::new(&model, &Options::new().targets([Target::cpu()])).unwrap();
        let kernels = session.profile(&inputs.map(Value::from)).unwrap();
        assert!(session.plans()[0].fallbacks().is_empty());
        Vec::from_iter(
            kernels
                .iter()
                .map(|kernel| kernel.name.starts_with("recurrent")),
        )
    };
    let single = kernels([
        tensor(&[50, 1, 1], &[0.5_f32; 50]),
        tensor(&[1, 4, 1], &[0.5_f32; 4]),
    ]);
    assert!(single.contains(&true) && single.len() <= 3, "{single:?}");
    let double = kernels([
        tensor(&[50, 1, 1], &[0.5_f64; 50]),
        tensor(&[1, 4, 1], &[0.5_f64; 4]),
    ]);
    assert!(!double.contains(&true) && double.len() > 50, "{double:?}");
}

#[test]
fn a_scan_stacks_strings() {
    const STRING: i64 = 8;
    let body = graph([node("Identity", "word", "same")], "same").input("word", STRING, &[]);
    let scan = node("Scan", "a", "y").int("num_scan_inputs", 1);
    let words = Tensor::from_strings([40], (0..40).map(|number| number.to_string())).unwrap();
    let inputs = [words.clone()];
    let model = open_model([scan.subgraph("body", body)], 17, &inputs);
    assert_model_gives(&model, &inputs, &words);
}
