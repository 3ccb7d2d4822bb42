//! onnxruntime's session options and runs, as the Python and C fronts share them.

use tachylite::compat::{self, CPU_PROVIDER, Location, Provider, RunControl, SessionConfig};
use tachylite::{Model, Precision, Session, Target, Tensor, Value};
use tachylite_tests::onnx_file::{FLOAT, external, graph, model, node};
use tachylite_tests::{gpu, only};

/// Adds to `x` two numbers that are in the file `weights`, and also negates it.
fn file() -> Vec<u8> {
    let graph = graph([node("Add", "x,w", "y"), node("Neg", "x", "z")], "y,z")
        .input("x", FLOAT, &[])
        .constant("w", external(&[2], "weights", 0));
    model(graph, 18).into()
}

fn weights() -> Tensor {
    Tensor::vector([10.0_f32, 20.0])
}

fn with_entries(entries: &[(&str, &str)]) -> SessionConfig {
    let owned = |&(key, value): &(&str, &str)| (key.to_owned(), value.to_owned());
    SessionConfig {
        providers: vec![Provider::new(CPU_PROVIDER)],
        entries: entries.iter().map(owned).collect(),
        ..SessionConfig::default()
    }
}

fn supplied() -> Model {
    let mut config = with_entries(&[]);
    config.external_files = [("weights".into(), weights().as_bytes().into())].into();
    config.read(file()).unwrap()
}

#[test]
fn a_config_supplies_weights_in_three_ways() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weights"), weights().as_bytes()).unwrap();
    let key = "session.model_external_initializers_file_folder_path";
    let by_folder = with_entries(&[(key, folder.path().to_str().unwrap())]);
    let mut by_name = with_entries(&[]);
    assert!(by_name.read(file()).is_err());
    by_name.initializers.push(("w".into(), weights()));

    let read = |config: &SessionConfig| config.read(file()).unwrap();
    for model in [supplied(), read(&by_folder), read(&by_name)] {
        let session = Session::new(&model, &by_name.options(&model).unwrap()).unwrap();
        // The input is declared as a scalar, which onnxruntime takes for any shape.
        let outputs = (session.run([("x", Tensor::vector([1.0_f32, 2.0]))])).unwrap();
        assert_eq!(outputs[0].as_slice::<f32>().unwrap(), [11.0, 22.0]);
    }
}

#[test]
fn entries_override_providers_and_are_refused_if_they_cannot_work() {
    let model = supplied();
    let config = with_entries(&[
        ("tachylite.targets", "ref"),
        ("tachylite.precision", "f16"),
        ("session.intra_op.allow_spinning", "0"),
    ]);
    let options = config.options(&model).unwrap();
    assert_eq!(options.get_targets(), [Target::reference()]);
    assert_eq!(options.get_precision(), Precision::F16);
    for entry in [
        ("tachylite.precision", "f15"),
        ("session.disable_cpu_ep_fallback", "1"),
        ("ep.context_enable", "1"),
    ] {
        let error = with_entries(&[entry]).options(&model).unwrap_err();
        assert!(error.to_string().contains(entry.0), "{error}");
    }
}

#[test]
fn a_value_passes_from_a_gpu_to_any_session() {
    let Some(gpu) = gpu() else { return };
    let session = |target| Session::new(supplied(), &only(&target)).unwrap();
    let run = |session: &Session, input: Value, outputs: &[_]| {
        compat::run(session, &[input], outputs, RunControl::default()).unwrap()
    };
    let (on_gpu, on_cpu) = (session(gpu), session(Target::cpu()));
    assert_eq!(compat::providers_of(&on_gpu)[0].name, compat::GPU_PROVIDER);
    let wanted = [(0, Location::Host), (1, Location::Device)];
    let first = run(&on_gpu, Tensor::scalar(3.0_f32).into(), &wanted);
    assert_eq!(first[0].as_slice::<f32>().unwrap(), [13.0, 23.0]);
    for session in [on_gpu, on_cpu] {
        let buffer = first[1].as_buffer().unwrap().into();
        let second = run(&session, buffer, &[(1, Location::Host)]);
        assert_eq!(second[0].as_slice::<f32>().unwrap(), [3.0]);
    }
}
