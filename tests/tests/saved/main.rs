//! Saved models.

mod growth;
mod onnx_files;
mod ownership;
mod paths;
mod program;
mod refusals;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tachylite::{Model, Options, Precision, Session, Target, Tensor, Value, onnx};
use tachylite_tests::onnx_file::{FLOAT, graph, model, node, open_model};
use tachylite_tests::{backend, gpu, only, run};

const ATTENTION: &str = "dynamic_batch_and_sequence_self_attention";

fn in_tests(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn case(name: &str) -> Result<Model> {
    Ok(Model::load(
        in_tests("cases").join(name).join("model.onnx"),
    )?)
}

/// The inputs of each of a case's data sets.
fn data_sets(name: &str, model: &Model) -> Result<Vec<Vec<Value>>> {
    let folders = (0..).map(|number| in_tests(format!("cases/{name}/test_data_set_{number}")));
    let read = |folder: PathBuf| backend::read(&folder, "input", model.inputs());
    folders
        .take_while(|folder| folder.exists())
        .map(read)
        .collect()
}

fn saved(session: &Session) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.tachy");
    session.save(&path)?;
    Ok(fs::read(path)?)
}

fn open(file: Vec<u8>) -> Result<Session> {
    let model = Model::from_bytes(file)?;
    Ok(Session::new(&model, &model.options())?)
}

fn cpu() -> Options {
    only(&Target::cpu())
}

/// Changes the first `old` in a file for as many other bytes, and mends the checksums.
fn forge(mut file: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let start = file.windows(old.len()).position(|found| found == old);
    let start = start.unwrap_or_else(|| panic!("there is no {}", old.escape_ascii()));
    file[start..][..old.len()].copy_from_slice(new);
    let body = crc32fast::hash(&file[36..]);
    file[12..16].copy_from_slice(&body.to_le_bytes());
    let header = crc32fast::hash(&file[..32]);
    file[32..36].copy_from_slice(&header.to_le_bytes());
    file
}

#[test]
fn every_case_gives_the_same_bits_and_plans_once_saved_on_cpu() -> Result<()> {
    for entry in fs::read_dir(in_tests("cases"))? {
        let name = entry?.file_name().into_string().unwrap();
        let original = Session::new(case(&name)?, &cpu())?;
        let data_sets = data_sets(&name, original.model())?;
        original.prepare(&data_sets[0])?;
        let loaded = open(saved(&original)?)?;
        // Later data sets may fail the guards of the saved plan.
        for inputs in &data_sets {
            let [expected, actual] = [&original, &loaded].map(|session| {
                let outputs = session.run_ordered(inputs).unwrap();
                let encoded = |output| onnx::encode_value("", output).unwrap();
                let outputs = Vec::from_iter(outputs.iter().map(encoded));
                let plans = session.prepare(inputs).unwrap();
                (
                    outputs,
                    Vec::from_iter(plans.iter().map(ToString::to_string)),
                )
            });
            assert_eq!(actual, expected, "{name}");
        }
    }
    Ok(())
}

#[test]
fn a_saved_plan_is_used_only_by_its_build_and_with_its_options() -> Result<()> {
    let negating = graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[-1]);
    let session = Session::new(Model::from_bytes(model(negating, 17))?, &cpu())?;
    run(&session, &[Tensor::vector([1.0_f32; 3])])?;
    // With a plan that differs from the model, an output tells which of them it came from.
    let file = forge(saved(&session)?, b"= neg", b"= abs");
    let uses_the_plan = |file: &[u8], options: &Options, length: usize| {
        let session = Session::new(Model::from_bytes(file)?, options)?;
        let outputs = run(&session, &[Tensor::vector(vec![2.0_f32; length])])?;
        anyhow::Ok(outputs[0].as_slice::<f32>()?[0] == 2.0)
    };
    assert!(uses_the_plan(&file, &cpu(), 5)?);
    assert!(uses_the_plan(&file, &only(&Target::reference()), 5)?);
    assert!(uses_the_plan(&saved(&open(file.clone())?)?, &cpu(), 5)?);
    assert!(!uses_the_plan(&file, &cpu(), 1)?);
    assert!(!uses_the_plan(&file, &cpu().precision(Precision::F16), 5)?);

    // The same release, built from another source.
    let release = concat!(env!("CARGO_PKG_VERSION"), "+");
    let (text, other) = (String::from_utf8_lossy(&file), [b'0'; 32]);
    let fingerprint = &text.rsplit_once(release).unwrap().1[..other.len()];
    let from_another = forge(file.clone(), fingerprint.as_bytes(), &other);
    assert!(!uses_the_plan(&from_another, &cpu(), 5)?);
    assert!(!uses_the_plan(&forge(file, b"= abs", b"= ???"), &cpu(), 5)?);
    Ok(())
}

#[test]
fn options_are_kept_but_for_those_of_the_machine() -> Result<()> {
    let targets = [
        Target::cpu().threads(1).vector_width(2),
        Target::reference(),
    ];
    let options = Options::new()
        .targets(targets)
        .precision(Precision::F16)
        .dim("batch", 2)
        .pin_operator("Softmax", 1)
        .disable_pass(Options::passes()[0]);
    let loaded = Model::from_bytes(saved(&Session::new(case(ATTENTION)?, &options)?)?)?;
    let expected = options.targets([Target::cpu(), Target::reference()]);
    assert_eq!(format!("{:?}", loaded.options()), format!("{expected:?}"));
    Ok(())
}

#[test]
fn a_calibration_is_kept() -> Result<()> {
    let plain = Session::new(case(ATTENTION)?, &cpu())?;
    let samples = data_sets(ATTENTION, plain.model())?;
    let calibration = plain.calibrate(&samples)?;
    let weights_only = cpu().precision(Precision::Int8);
    let calibrated = Session::new(
        plain.model(),
        &weights_only.clone().calibration(calibration),
    )?;
    let loaded = open(saved(&calibrated)?)?;
    let outputs = |session: &Session| session.run_ordered(&samples[0])?.to_tensors();
    assert_eq!(outputs(&loaded)?, outputs(&calibrated)?);
    assert_ne!(
        outputs(&loaded)?,
        outputs(&Session::new(plain.model(), &weights_only)?)?
    );
    Ok(())
}

#[test]
fn automatic_targets_are_chosen_where_the_file_is_opened() -> Result<()> {
    let tuned = Target::auto().into_iter().map(|target| target.tune(true));
    let session = Session::new(case(ATTENTION)?, &Options::new().targets(tuned.clone()))?;
    let file = saved(&session)?;
    assert!(String::from_utf8_lossy(&file).contains(r#"[{"name":"auto","tune":true}]"#));
    let targets = Model::from_bytes(file)?.options().get_targets();
    assert_eq!(targets, Vec::from_iter(tuned));
    Ok(())
}

#[test]
fn pins_keep_the_list_that_they_were_given_for() -> Result<()> {
    let options = Options::new().pin_operator("Softmax", 0);
    let file = saved(&Session::new(case(ATTENTION)?, &options)?)?;
    let list = format!(r#""targets":[{{"name":"{}"}}"#, Target::auto()[0]);
    assert!(String::from_utf8_lossy(&file).contains(&list));
    Ok(())
}

#[test]
fn a_file_from_one_target_runs_on_another() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let name = "file_external_data_at_offsets_in_one_file";
    let inputs = &data_sets(name, &case(name)?)?[0];
    let sessions = [cpu(), only(&gpu)].map(|options| {
        let session = Session::new(case(name).unwrap(), &options).unwrap();
        (options, session)
    });
    for ((_, maker), (options, native)) in sessions.iter().zip(sessions.iter().rev()) {
        let moved = Session::new(Model::from_bytes(saved(maker)?)?, options)?;
        assert_eq!(
            moved.run_ordered(inputs)?.to_tensors()?,
            native.run_ordered(inputs)?.to_tensors()?
        );
    }
    Ok(())
}

#[test]
fn changes_to_a_model_are_kept() -> Result<()> {
    let original = case("file_initializers_also_listed_as_inputs")?;
    let changed = original.without_default(original.defaults()[0].name())?;
    let loaded = open(saved(&Session::new(&changed, &cpu())?)?)?;
    assert_eq!(loaded.model().inputs(), changed.inputs());

    let random = graph([node("RandomUniform", "", "y").ints("shape", &[8])], "y");
    let seeded = Session::new(Model::from_bytes(model(random, 17))?.with_seed(7), &cpu())?;
    let unoptimized = Session::new(Model::from_bytes(saved(&seeded)?)?, &cpu().optimize(false))?;
    assert_eq!(run(&unoptimized, &[])?, run(&seeded, &[])?);
    Ok(())
}

#[test]
fn a_file_that_is_in_use_can_be_saved_over() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.tachy");
    let original = Session::new(case(ATTENTION)?, &cpu())?;
    original.save(&path)?;
    let loaded = Session::load(&path)?;
    Session::new(program::every_operator()?, &program::options())?.save(&path)?;

    let inputs = &data_sets(ATTENTION, original.model())?[0];
    assert_eq!(
        loaded.run_ordered(inputs)?.to_tensors()?,
        original.run_ordered(inputs)?.to_tensors()?
    );
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}

/// The files in `fixtures/` are never written again: every release has to open them as they are.
#[test]
fn an_onnx_model_of_version_1_opens() -> Result<()> {
    let name = "file_external_data_at_offsets_in_one_file";
    let file = fs::read(in_tests("fixtures/version-1-onnx.tachy"))?;
    // With an operator changed in the file's plan, the outputs show that the plan is not used.
    let with_a_wrong_plan = forge(file.clone(), b"= add", b"= sub");
    for loaded in [open(file)?, open(with_a_wrong_plan)?] {
        let original = Session::new(case(name)?, &loaded.model().options())?;
        let inputs = &data_sets(name, original.model())?[0];
        let [actual, expected] = [loaded, original].map(|session| session.run_ordered(inputs));
        assert_eq!(actual?.to_tensors()?, expected?.to_tensors()?);
    }
    Ok(())
}

#[test]
fn a_file_whose_plan_has_no_checks_gets_them() -> Result<()> {
    let session = Session::load(in_tests("fixtures/version-1-unchecked-plan.tachy"))?;
    let rows = |ids: [i64; 2]| run(&session, &[Tensor::vector(ids)]);
    assert_eq!(rows([1, -1])?, [Tensor::vector([11.0_f32, 13.0])]);
    let message = r#"Gather "embed": the index 99 is outside the range [-4, 3]"#;
    assert_eq!(rows([1, 99]).unwrap_err().to_string(), message);
    Ok(())
}

#[test]
fn a_file_whose_node_has_an_unknown_attribute_opens_and_can_be_saved_again() -> Result<()> {
    let old = Session::load(in_tests("fixtures/version-1-unknown-attribute.tachy"))?;
    let file = saved(&old)?;
    for session in [old, open(file.clone())?] {
        let outputs = run(&session, &[Tensor::vector([-1.0_f32, 2.0])])?;
        assert_eq!(outputs, [Tensor::vector([0.0_f32, 2.0])]);
    }
    // So a later release would write it, to which the attribute means something.
    let error = open(forge(file, br#","lenient":true"#, &[b' '; 15])).unwrap_err();
    assert!(error.to_string().contains("is not supported"), "{error}");
    Ok(())
}

#[test]
fn a_calibration_of_version_1_finds_its_layers() -> Result<()> {
    let name = "file_domain_spelt_ai_onnx_in_opset_import";
    let original = Session::new(case(name)?, &cpu())?;
    let samples = data_sets(name, original.model())?;
    let outputs = |model: &Model, options: Options| {
        let session = Session::new(model, &options)?;
        session.run_ordered(&samples[0])?.to_tensors()
    };
    let saved = Model::load(in_tests("fixtures/version-1-calibration.tachy"))?;
    let afresh = (cpu().precision(Precision::Int8)).calibration(original.calibrate(&samples)?);
    let quantized = outputs(&saved, saved.options())?;
    assert_eq!(quantized, outputs(original.model(), afresh)?);
    assert_ne!(quantized, outputs(original.model(), cpu())?);
    Ok(())
}

#[test]
fn the_options_of_version_1_keep_their_meaning() -> Result<()> {
    let model = Model::load(in_tests("fixtures/version-1-options.tachy"))?;
    let gpu = Target::gpu().cooperative_matrices(false).tune(true);
    let expected = Options::new()
        .targets([gpu.weight_budget(1 << 20), Target::cpu()])
        .split_batch("batch")
        .precision(Precision::Int8)
        .keep_precision("dense")
        .dim("rows", 2)
        .pin_node("dense", 1)
        .pin_operator("Relu", 1)
        .optimize(false)
        .disable_pass("simplify");
    assert_eq!(format!("{:?}", model.options()), format!("{expected:?}"));

    let without_a_gpu = model.options().targets([Target::cpu(), Target::cpu()]);
    let input = Tensor::new([1, 2, 2], [5.0_f32, 2.0, 1.0, 4.0])?;
    let outputs = run(&Session::new(&model, &without_a_gpu)?, &[input])?;
    assert_eq!(outputs[0].as_slice::<f32>()?, [3.0, 0.0]);
    Ok(())
}

#[test]
fn a_recurrent_layer_runs_in_its_targets_own_way_wherever_it_was_saved() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let inputs =
        [[2, 1, 1], [1; 3]].map(|shape| Tensor::new(shape, vec![0.5_f32; shape[0]]).unwrap());
    let layer = open_model([node("RNN", "a,b,b", "y")], 17, &inputs);
    for (saver, opener, has_kernel) in [(cpu(), only(&gpu), false), (only(&gpu), cpu(), true)] {
        let session = Session::new(&layer, &saver)?;
        run(&session, &inputs)?;
        let opened = Session::new(Model::from_bytes(saved(&session)?)?, &opener)?;
        let kernels = opened.profile(&inputs.clone().map(Value::from))?;
        let is_recurrent = kernels
            .iter()
            .any(|kernel| kernel.name.starts_with("recurrent"));
        assert_eq!(is_recurrent, has_kernel);
    }
    Ok(())
}
