//! Real models, half on the GPU and half on the CPU.

use anyhow::Result;
use tachylite::{Options, Session, Target};
use tachylite_tests::models::{Accuracy, Exported};

use crate::need_gpu;

/// Gives the GPU a budget that ends partway through the model, and checks that both do real work.
fn check_split(name: &str, budget: u64) -> Result<()> {
    need_gpu!();
    let Some(exported) = Exported::find(name) else {
        return Ok(());
    };
    let targets = [Target::gpu().weight_budget(budget), Target::cpu()];
    let session = Session::new(exported.model()?, &Options::new().targets(targets))?;
    exported.check_data_set(1, &session, Accuracy::Fine)?;
    session.check_lowering()?;

    let plan = &session.plans()[0];
    let instructions = |target_id| -> usize {
        let regions = plan
            .regions()
            .iter()
            .filter(|region| region.target_id == target_id);
        regions
            .flat_map(|region| &region.reasons)
            .map(|(_, count)| count)
            .sum()
    };
    let (on_gpu, on_cpu) = (instructions(0), instructions(1));
    assert!(
        on_gpu < 2 * on_cpu && on_cpu < 2 * on_gpu,
        "{on_gpu} on the GPU, {on_cpu} on the CPU"
    );
    assert_eq!(plan.regions().len(), 2);
    assert!(plan.regions()[0].weight_bytes <= budget);
    Ok(())
}

#[test]
fn resnet50_on_gpu_and_cpu_with_one_driver() -> Result<()> {
    // Most of its 102 MB of weights are in its last layers.
    check_split("resnet50", 14_000_000)
}

#[test]
fn minilm_on_gpu_and_cpu_with_one_driver() -> Result<()> {
    // The embeddings take 48 MB, and each of six layers 7 MB.
    check_split("minilm", 69_000_000)
}
