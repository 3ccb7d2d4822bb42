//! Placement by support, order, cost, pins and budgets. Vulkan has no `sin` of `f64`, which is how
//! these programs get an instruction that the GPU lacks.

use insta::assert_snapshot;
use tachylite::compare::deviation;
use tachylite::{ErrorKind, Options, Reason, Result, Session, Target, Tensor};

use crate::{compile, counting, filled, need_gpu, on, region_targets, run_one};

/// Checks a session against the reference evaluator.
fn check(text: &str, session: &Session, inputs: &[Tensor]) -> Result<()> {
    let expected = run_one(&compile(text, &on("ref"))?, inputs)?;
    let error = deviation(&run_one(session, inputs)?, &expected).unwrap();
    assert!(error.largest <= 1e-4, "{error:?}");
    Ok(())
}

fn reasons(session: &Session) -> Vec<Vec<Reason>> {
    let plan = &session.plans()[0];
    let reasons = plan
        .regions()
        .iter()
        .map(|region| region.reasons.iter().map(|(reason, _)| *reason).collect());
    reasons.collect()
}

/// Matmuls that are worth a GPU, with a few small steps between them, two of which it cannot run.
const INTERRUPTED: &str = r#"module main {
    %x = parameter "x" : f32[256, 512]
    %w = literal f32[512, 512] seed=1
    %first = matmul %x, %w
    %corner = slice axis=0 start=0 length=1 %first
    %wide = cast f64 %corner
    %once = sin %wide from Sin "once"
    %between = mul %once, %once
    %twice = sin %between from Sin "twice"
    %narrow = cast f32 %twice
    %spread = broadcast [256, 512] %narrow
    %scaled = mul %first, %spread
    %second = matmul %scaled, %w
    return %second
}"#;

#[test]
fn a_small_island_does_not_go_back_to_the_gpu() -> Result<()> {
    need_gpu!();
    let targets = [Target::gpu(), Target::cpu().threads(1)];
    let session = compile(INTERRUPTED, &Options::new().targets(targets))?;
    check(INTERRUPTED, &session, &[filled(&[256, 512], 0.01)])?;
    assert_eq!(region_targets(&session), [0, 1, 0]);
    assert_eq!(reasons(&session)[1], [Reason::Unsupported, Reason::Island]);

    let plan = &session.plans()[0];
    let nodes: Vec<_> = plan
        .fallbacks()
        .iter()
        .map(|fallback| &fallback.node)
        .collect();
    assert_eq!(nodes, ["Sin \"once\"", "Sin \"twice\""]);
    // The input and the output cross, and one row of `f64` each way. `first` stays where it is.
    let crossing = 2 * (256 * 512 * 4 + 512 * 8);
    assert_eq!(session.statistics().copies, 4);
    assert_eq!(session.statistics().bytes_copied, crossing);
    let foreseen = plan
        .regions()
        .iter()
        .map(|region| region.bytes_uploaded + region.bytes_downloaded);
    assert_eq!(foreseen.sum::<u64>(), crossing);
    Ok(())
}

#[test]
fn the_gpu_alone_refuses_what_it_lacks() -> Result<()> {
    need_gpu!();
    let error = compile(INTERRUPTED, &on("gpu")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("gpu:0 cannot run it"), "{error}");
    let pinned = compile(INTERRUPTED, &on("gpu,cpu").pin_node("twice", 0)).unwrap_err();
    assert!(
        pinned
            .to_string()
            .starts_with("Sin \"twice\": it is pinned: gpu:0 cannot run it"),
        "{pinned}"
    );
    Ok(())
}

/// Four layers, each with 1,024 bytes of weights.
const LAYERS: &str = r#"module main {
    %x = parameter "x" : f32[s0, 16]
    %w0 = literal f32[16, 16] seed=0
    %w1 = literal f32[16, 16] seed=1
    %w2 = literal f32[16, 16] seed=2
    %w3 = literal f32[16, 16] seed=3
    %p0 = matmul %x, %w0 from MatMul "layer0"
    %a0 = abs %p0 from Abs "abs0"
    %p1 = matmul %a0, %w1 from MatMul "layer1"
    %a1 = abs %p1 from Abs "abs1"
    %p2 = matmul %a1, %w2 from MatMul "layer2"
    %a2 = abs %p2 from Abs "abs2"
    %p3 = matmul %a2, %w3 from MatMul "layer3"
    return %p3
}"#;

fn run_layers(options: &Options) -> Result<Session> {
    let session = compile(LAYERS, options)?;
    check(LAYERS, &session, &[counting(&[3, 16])])?;
    Ok(session)
}

#[test]
fn the_first_target_in_the_list_is_preferred() -> Result<()> {
    need_gpu!();
    for (targets, name, copies) in [("gpu,cpu", "gpu:0", 2), ("cpu,gpu", "cpu", 0)] {
        let session = run_layers(&on(targets))?;
        assert_eq!(session.targets()[0].name, name);
        assert_eq!(region_targets(&session), [0]);
        assert_eq!(session.statistics().copies, copies);
    }
    Ok(())
}

#[test]
fn a_pin_by_name_beats_a_pin_by_operator() -> Result<()> {
    need_gpu!();
    let session = run_layers(
        &on("cpu,gpu")
            .pin_operator("MatMul", 1)
            .pin_node("layer1", 0),
    )?;
    assert_eq!(region_targets(&session), [1, 0, 1, 0, 1]);
    assert_eq!(reasons(&session)[1], [Reason::FirstChoice, Reason::Pinned]);
    assert_eq!(session.statistics().copies, 6);
    Ok(())
}

#[test]
fn a_model_over_budget_is_cut_once_for_each_gpu() -> Result<()> {
    need_gpu!();
    let targets = [
        Target::gpu().weight_budget(2500),
        Target::gpu().weight_budget(1024),
        Target::cpu(),
    ];
    let session = run_layers(&Options::new().targets(targets))?;
    assert_snapshot!(session.plans()[0]);
    let weights = |session: &Session| -> Vec<_> {
        let plans = session.plans();
        plans[plans.len() - 1]
            .regions()
            .iter()
            .map(|region| region.weight_bytes)
            .collect()
    };
    assert_eq!(weights(&session), [2048, 1024, 1024]);
    assert_eq!(session.statistics().copies, 4);

    // A second plan shares the weights, and so has room for the same ones.
    let two_gpus = [
        Target::gpu().weight_budget(2048),
        Target::gpu().weight_budget(2048),
    ];
    let session = run_layers(&Options::new().targets(two_gpus))?;
    check(LAYERS, &session, &[counting(&[1, 16])])?;
    assert_eq!(session.statistics().plans_compiled, 2);
    assert_eq!(weights(&session), [2048, 2048]);
    Ok(())
}

#[test]
fn quantized_weights_count_as_their_codes_and_scales() -> Result<()> {
    need_gpu!();
    let model = |block: usize| {
        format!(
            r#"module main {{
                %x = parameter "x" : f32[1, 256]
                %w = literal quantized f32 (u8[256, 128] seed=1, scales block=[{block}, 1] f32[{}, 128] seed=2)
                %y = matmul %x, %w
                return %y
            }}"#,
            256 / block
        )
    };
    let options = Options::new().targets([Target::gpu().weight_budget(24 << 10)]);
    let (session, input) = (compile(&model(32), &options)?, counting(&[1, 256]));
    let profile = session.profile(&[input.clone().into()])?;
    // The codes, the scales, and one zero point.
    let weight_bytes = 256 * 128 / 2 + 8 * 128 * 4 + 4;
    assert_eq!(session.plans()[0].regions()[0].weight_bytes, weight_bytes);
    assert_eq!(profile[0].bytes, weight_bytes + (256 + 128) * 4);

    // A GPU makes floats of such small blocks.
    let refused = compile(&model(16), &options).and_then(|session| run_one(&session, &[input]));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

#[test]
fn a_model_that_fits_nowhere_is_an_error() -> Result<()> {
    need_gpu!();
    let error =
        run_layers(&Options::new().targets([Target::gpu().weight_budget(3000)])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_snapshot!(error, @r#"MatMul "layer2": gpu:0 has no room for 1024 more bytes of weights: it holds 2048, and its budget is 3000; list cpu as a target too, to run it there"#);
    Ok(())
}

#[test]
fn a_value_crosses_once_however_many_regions_use_it() -> Result<()> {
    need_gpu!();
    let text = r#"module main {
        %x = parameter "x" : f32[8]
        %a = abs %x from Gpu "a"
        %b = add %a, %x from Cpu "b"
        %c = mul %b, %x from Gpu "c"
        %d = sub %c, %a from Cpu "d"
        %e = max %d, %b from Gpu "e"
        %f = add %e, %a from Gpu "f"
        return %f
    }"#;
    let session = compile(
        text,
        &on("gpu,cpu").pin_operator("Gpu", 0).pin_operator("Cpu", 1),
    )?;
    check(text, &session, &[counting(&[8])])?;
    assert_eq!(region_targets(&session), [0, 1, 0, 1, 0]);
    // Up go x, b and d; down come a, c and f.
    assert_eq!(session.statistics().copies, 6);
    Ok(())
}

#[test]
fn a_broadcast_crosses_as_its_input() -> Result<()> {
    need_gpu!();
    let text = r#"module main {
        %x = parameter "x" : f32[1, 8]
        %row = abs %x from Cpu "row"
        %rows = broadcast [100, 8] %row
        %w = literal f32[100, 8] seed=1
        %product = mul %rows, %w from Gpu "product"
        %total = reduce sum axes=[0] %product from Gpu "total"
        return %total
    }"#;
    let session = compile(
        text,
        &on("gpu,cpu").pin_operator("Gpu", 0).pin_operator("Cpu", 1),
    )?;
    check(text, &session, &[counting(&[1, 8])])?;
    assert_eq!(session.statistics().bytes_copied, 2 * 8 * 4);
    Ok(())
}

#[test]
fn names_stay_text_in_reports() -> Result<()> {
    let text = r#"module main {
        %x = parameter "\"]; evil [\n\u{1b}" : f32[2]
        %y = abs %x from Abs "\\\"}&amp;\n"
        return %y
    }"#;
    let plan = &compile(text, &on("ref"))?.plans()[0];
    assert_snapshot!(plan.to_dot());
    assert!(!plan.to_string().contains('\u{1b}'));
    Ok(())
}

#[test]
fn a_pinned_node_is_not_merged_into_attention() -> Result<()> {
    let text = r#"module main {
        %q = parameter "q" : f32[2, 5, 4]
        %keys = transpose [0, 2, 1] %q from Transpose "keys"
        %scores = matmul %q, %keys from MatMul "scores"
        %weights = softmax %scores from Softmax "weights"
        %y = matmul %weights, %q from MatMul "y"
        return %y
    }"#;
    assert!(
        compile(text, &on("cpu,ref"))?.plans()[0]
            .to_string()
            .contains("attention")
    );
    let session = compile(text, &on("cpu,ref").pin_operator("Softmax", 1))?;
    check(text, &session, &[counting(&[2, 5, 4])])?;
    assert_eq!(region_targets(&session), [0, 1, 0]);
    assert_eq!(reasons(&session)[1], [Reason::Pinned]);
    Ok(())
}

#[test]
fn small_steps_stay_with_weights_that_never_fit() -> Result<()> {
    need_gpu!();
    let targets = [Target::gpu().weight_budget(1000), Target::cpu()];
    let session = run_layers(&Options::new().targets(targets))?;
    assert_eq!(region_targets(&session), [1]);
    Ok(())
}
