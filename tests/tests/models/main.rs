//! Whole models against onnxruntime's outputs, each at two shapes.

mod decoders;
mod exports;

use anyhow::Result;
use tachylite::{Precision, Session, Target, Tensor};
use tachylite_tests::models::{Accuracy, Exported};
use tachylite_tests::{gpu, only, run};

fn cpu() -> Option<Target> {
    Some(Target::cpu())
}

fn check(
    name: &str,
    target: Option<Target>,
    precision: Precision,
    accuracy: Accuracy,
) -> Result<()> {
    let (Some(exported), Some(target)) = (Exported::find(name), target) else {
        return Ok(());
    };
    let session = Session::new(exported.model()?, &only(&target).precision(precision))?;
    exported.check(&session, accuracy)?;
    for plan in session.plans() {
        assert_eq!(plan.fallbacks(), [], "{target} did not run it all");
    }
    Ok(())
}

/// A module for each model, with a test for each `name: (target, precision, accuracy)`.
macro_rules! models {
    ([$($model:ident),+ $(,)?] $tests:tt) => {
        $(mod $model {
            use super::*;

            models!(@ $model $tests);
        })+
    };
    (@ $model:ident { $($(#[$attribute:meta])* $test:ident: ($target:ident, $precision:ident, $accuracy:ident),)+ }) => {
        $(#[test]
        $(#[$attribute])*
        fn $test() -> Result<()> {
            check(stringify!($model), $target(), Precision::$precision, Accuracy::$accuracy)
        })+
    };
}

// A software driver spends most of a test compiling shaders, for some seconds a model, so it gets
// only a few. docs/internals/testing.md says what the names of tests mean to `cargo xtask test`.

models!([minilm] {
    on_cpu: (cpu, Original, Fine),
    on_gpu: (gpu, Original, Fine),
    on_gpu_in_f16: (gpu, F16, Coarse),
});

models!([resnet50, mobilenet_v2, bert_base] {
    on_cpu: (cpu, Original, Fine),
    on_one_driver: (gpu, Original, Fine),
    on_one_driver_in_f16: (gpu, F16, Coarse),
});

models!([deberta_dynamo, denoiser_dynamo, llama_dynamo, recurrent] {
    on_cpu: (cpu, Original, Fine),
    on_one_driver: (gpu, Original, Fine),
});

models!([
    gpt2, r3d_18, resnext50_32x4d, vit_base,
    convnext, convnext_dynamo, deberta, denoiser, detr, detr_dynamo, faster_rcnn,
    hifigan, hifigan_dynamo, llama, lraspp, lraspp_dynamo, segformer, segformer_dynamo,
    swin, swin_dynamo, t5, t5_dynamo, wav2vec2, wav2vec2_dynamo, whisper, whisper_dynamo,
] {
    on_cpu: (cpu, Original, Fine),
    #[ignore = "slow on a software device"]
    on_hardware: (gpu, Original, Fine),
});

models!([bert_int8, resnet18_int8] {
    on_cpu: (cpu, Original, Coarse),
    #[ignore = "slow on a software device"]
    on_hardware: (gpu, Original, Coarse),
});

#[test]
fn minilm_needs_few_plans_for_all_lengths_on_cpu() -> Result<()> {
    let Some(exported) = Exported::find("minilm") else {
        return Ok(());
    };
    let session = Session::new(exported.model()?, &only(&Target::cpu()))?;
    for length in 2..=128 {
        let ones = Tensor::new([1, length], vec![1_i64; length])?;
        assert_eq!(run(&session, &vec![ones; 3])?[0].shape(), [1, length, 384]);
    }
    let plans = session.statistics().plans_compiled;
    assert!((1..=3).contains(&plans), "{plans} plans");
    Ok(())
}
