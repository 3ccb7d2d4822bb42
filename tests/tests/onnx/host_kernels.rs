//! Strings, tables and images: what the comparisons with onnxruntime cannot show.

use tachylite::{ErrorKind, Model, Options, Reason, Session, Target, Tensor};
use tachylite_tests::onnx_file::{Message, node, open_model};
use tachylite_tests::{gpu, only, run, targets, values};

fn strings(shape: &[usize], joined: &str) -> Tensor {
    Tensor::from_strings(shape, joined.split(',')).unwrap()
}

fn output(node: Message, inputs: &[Tensor]) -> tachylite::Result<Tensor> {
    let session = Session::new(open_model([node], 21, inputs), &only(&Target::cpu()))?;
    Ok(run(&session, inputs)?.remove(0))
}

/// Counts "to", "be" and "to be" in texts.
fn word_counter() -> Model {
    let nodes = [
        node("StringNormalizer", "a", "lower").text("case_change_action", "LOWER"),
        node("com.microsoft.Tokenizer", "lower", "words")
            .texts("separators", &[" "])
            .text("pad_value", "#")
            .int("mark", 0)
            .int("mincharnum", 1),
        node("TfIdfVectorizer", "words", "y")
            .texts("pool_strings", &["to", "be", "to", "be"])
            .ints("ngram_counts", &[0, 2])
            .ints("ngram_indexes", &[0, 1, 2])
            .int("min_gram_length", 1)
            .int("max_gram_length", 2)
            .int("max_skip_count", 0),
    ];
    open_model(nodes, 21, &[strings(&[1], "")])
}

#[test]
fn texts_of_any_number_and_length_share_their_plans() {
    let session = Session::new(word_counter(), &only(&Target::cpu().threads(2))).unwrap();
    for (count, length) in [(2, 1), (7, 3), (1100, 1000), (3, 20)] {
        let text = |row: usize| format!("be {} {}", "x".repeat(length), "To be ".repeat(row % 5));
        let texts = Tensor::from_strings([count], (0..count).map(text)).unwrap();
        let counts = (0..count).flat_map(|row| [row % 5, row % 5 + 1, row % 5]);
        let counts = Vec::from_iter(counts.map(|count| count as f32));
        let wanted = Tensor::new([count, 3], counts).unwrap();
        assert_eq!(run(&session, &[texts]).unwrap(), [wanted]);
        assert_eq!(session.statistics().plans_compiled, 2);
    }
}

/// Twice the number of each colour.
fn colour_coder() -> (Model, [Tensor; 1]) {
    let nodes = [
        node("ai.onnx.ml.LabelEncoder", "a", "numbers")
            .texts("keys_strings", &["red", "green"])
            .floats("values_floats", &[1.0, 2.0]),
        node("Add", "numbers,numbers", "y"),
    ];
    let inputs = [strings(&[2], "green,red")];
    (open_model(nodes, 21, &inputs), inputs)
}

#[test]
fn a_host_kernel_is_reported_and_is_no_fallback() {
    let (model, inputs) = colour_coder();
    for target in targets() {
        let session = Session::new(&model, &only(&target)).unwrap();
        let outputs = run(&session, &inputs).unwrap();
        assert_eq!(outputs, [Tensor::vector([4.0_f32, 2.0])]);
        let plan = &session.plans()[0];
        assert_eq!(plan.fallbacks(), []);
        plan.check_lowering().unwrap();
        let call = "host \"lookup\" results=[f32[s0]]";
        assert!(plan.to_string().contains(call), "{plan}");
        let kernel = &session.profile(&values(&inputs)).unwrap()[0];
        assert_eq!([&kernel.name, &kernel.target], ["lookup", "host"]);
        assert!(kernel.node.starts_with("LabelEncoder"));
    }
}

#[test]
fn little_work_beside_a_host_kernel_stays_off_the_gpu() {
    let Some(gpu) = gpu() else { return };
    let (model, inputs) = colour_coder();
    let session = Session::new(model, &Options::new().targets([gpu, Target::cpu()])).unwrap();
    let plans = session.prepare(&values(&inputs)).unwrap();
    assert_eq!(plans[0].regions()[0].reasons, [(Reason::Island, 1)]);
}

#[test]
fn a_model_with_host_kernels_is_saved_after_it_ran() {
    let (model, inputs) = colour_coder();
    let session = Session::new(model, &only(&Target::cpu())).unwrap();
    let wanted = run(&session, &inputs).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tachy");
    session.save(&path).unwrap();
    assert_eq!(run(&Session::load(path).unwrap(), &inputs).unwrap(), wanted);
}

#[test]
fn gaps_among_strings_are_empty_strings() {
    let (square, pads) = (
        strings(&[2, 2], "a,b,c,d"),
        Tensor::vector([0_i64, 1, 0, -1]),
    );
    let upper = output(node("Trilu", "a", "y"), std::slice::from_ref(&square));
    assert_eq!(upper.unwrap(), strings(&[2, 2], "a,b,,d"));
    let inputs = [square, pads, strings(&[], "x")];
    let padded = |count, names| output(node("Pad", names, "y"), &inputs[..count]).unwrap();
    assert_eq!(padded(2, "a,b"), strings(&[2, 2], ",a,,c"));
    assert_eq!(padded(3, "a,b,c"), strings(&[2, 2], "x,a,x,c"));
}

#[test]
fn all_nans_are_one_key() {
    let given = [Tensor::vector([f32::NAN, 1.0, -f32::NAN, -0.0])];
    let encoder = node("ai.onnx.ml.LabelEncoder", "a", "y")
        .floats("keys_floats", &[0.0, f32::NAN])
        .texts("values_strings", &["zero", "nan"]);
    let labels = strings(&[4], "nan,_Unused,nan,zero");
    assert_eq!(output(encoder, &given).unwrap(), labels);
    let groups = output(node("Unique", "a", "distinct,first,y"), &given);
    assert_eq!(groups.unwrap(), Tensor::vector([2_i64, 1, 2, 0]));
}

#[test]
fn failures_name_their_node() {
    let failure = |node| output(node, &[strings(&[2], "1,one")]).unwrap_err();
    let error = failure(node("Cast", "a", "y").int("to", 1));
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "Cast \"y\": \"one\" is not a number");
    assert_eq!(
        failure(node("RegexFullMatch", "a", "y").text("pattern", "(a")).to_string(),
        "RegexFullMatch \"y\": the pattern \"(a\": unclosed group"
    );
    let error = failure(node("Add", "a,a", "y"));
    assert_eq!(error.kind(), ErrorKind::InvalidModel, "{error}");
}

#[test]
fn an_image_is_decoded_unless_it_is_damaged_or_claims_too_many_pixels() {
    let decoded = |format, file: &[u8]| {
        let decoder = node("ImageDecoder", "a", "y").text("pixel_format", format);
        output(decoder, &[Tensor::vector(file)])
    };
    let red_and_green = b"P6 2 1 255\n\xff\0\0\0\xff\0";
    let gray = Tensor::new([1, 2, 1], [76_u8, 150]).unwrap();
    assert_eq!(decoded("Grayscale", red_and_green).unwrap(), gray);
    for damaged in [&red_and_green[..14], b"no image", b""] {
        assert_eq!(decoded("BGR", damaged).unwrap().shape(), [0, 0, 3]);
    }
    let refusal = decoded("RGB", b"P6 20000 20000 255\n").unwrap_err();
    assert!(refusal.to_string().ends_with("limit of 2^27 pixels"));
}
