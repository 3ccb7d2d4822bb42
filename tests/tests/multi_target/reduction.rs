//! One reduction on several GPUs.

use fastrand::Rng;
use tachylite::compare::Tolerance;
use tachylite::{DType, Options, Target};
use tachylite_tests::{assert_gives, compile, expected, gpu, small_numbers};

/// Each device reduces its share, and the first adds up their results.
#[test]
fn a_reduction_across_devices() {
    const SHARE: usize = 5000;
    let Some(gpu) = gpu() else { return };
    for count in [2, 8] {
        let share = format!(
            r#"module share {{ %x = parameter "x" : f32[{SHARE}]  %y = reduce sum axes=[0] %x  return %y }}"#
        );
        let mut instructions = "%total0 = literal f32[] {0.0}".to_owned();
        for device in 0..count {
            instructions += &format!(
                " %part{device} = slice axis=0 start={} length={SHARE} %x
                  %tuple{device} = run_on_target {device} @share %part{device}
                  %sum{device} = get_tuple_elem 0 %tuple{device}
                  %total{} = add %total{device}, %sum{device}",
                device * SHARE,
                device + 1
            );
        }
        let ty = format!("f32[{}]", count * SHARE);
        let program = |body: &str| format!(r#"module main {{ %x = parameter "x" : {ty} {body} }}"#);
        let text = share + &program(&format!("{instructions} return %total{count}"));
        let inputs = [small_numbers(
            &mut Rng::with_seed(1),
            DType::F32,
            &[count * SHARE],
        )];
        let whole = program("%y = reduce sum axes=[0] %x  return %y");
        let devices: Vec<Target> = vec![gpu.clone(); count];
        let session = compile(&text, &Options::new().targets(devices)).unwrap();
        assert_gives(
            &session,
            &inputs,
            &expected(&whole, &inputs),
            Tolerance::EXACT,
        );
        let plan = session.plans().remove(0);
        assert!((0..count).all(|id| plan.regions().iter().any(|region| region.target_id == id)));
    }
}
