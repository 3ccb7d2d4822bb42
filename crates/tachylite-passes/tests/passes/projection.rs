//! Norm and gate fusion.

use tachylite_ir::Module;
use tachylite_passes::{Unlimited, fuse_projections};

use crate::check::{F32_TOLERANCE, count, rewritten, snapshot};
use crate::limits::Abilities;

fn fuse(module: &Module) -> tachylite_ir::Result<Module> {
    fuse_projections(module, &Unlimited)
}

fn feed_forward(outputs: &str) -> String {
    format!(
        r#"%x = parameter "x" : f32[s0, 4]
           %normal = normalize layer epsilon=0.5 %x
           %g = literal f32[1, 4] seed=1  %scale = broadcast [s0, 4] %g
           %b = literal f32[1, 4] seed=2  %shift = broadcast [s0, 4] %b
           %scaled = mul %scale, %normal  %rows = add %scaled, %shift
           %wg = literal f32[4, 6] seed=3  %wu = literal f32[4, 6] seed=4
           %gate = matmul %rows, %wg  %share = sigmoid %gate  %active = mul %share, %gate
           %up = matmul %rows, %wu  %y = mul %up, %active
           return {outputs}"#
    )
}

#[test]
fn a_norm_and_a_gate_become_one_projection() {
    snapshot!(fuse, feed_forward("%y"));
    let declined = |module: &_| fuse_projections(module, &Abilities::NONE);
    let module = rewritten(&declined, &feed_forward("%y"), 0.0);
    assert_eq!(count(&module, "projection"), 0);
}

#[test]
fn matmuls_that_are_needed_elsewhere_take_only_the_norm() {
    for other in ["%gate", "%share", "%active", "%up"] {
        let module = rewritten(&fuse, &feed_forward(&format!("%y, {other}")), F32_TOLERANCE);
        assert_eq!(
            (count(&module, "projection"), count(&module, "normalize")),
            (2, 0)
        );
    }
}

#[test]
fn only_the_first_half_of_a_matmul_can_gate_the_second() {
    for (starts, projections) in [([0, 3], 1), ([3, 0], 0), ([0, 2], 0)] {
        let body = format!(
            r#"%x = parameter "x" : f32[s0, 4]
               %w = literal f32[4, 6] seed=1  %both = matmul %x, %w
               %gate = slice axis=1 start={} length=3 %both  %active = gelu %gate
               %up = slice axis=1 start={} length=3 %both  %y = mul %active, %up
               return %y"#,
            starts[0], starts[1]
        );
        let module = rewritten(&fuse, &body, F32_TOLERANCE);
        assert_eq!(count(&module, "projection"), projections);
    }
}

#[test]
fn a_norm_in_f32_is_found_through_casts_but_only_along_the_depth() {
    for (rows, depth, norms) in [("s0", 8, 0), ("2*s0", 4, 1)] {
        let body = format!(
            r#"%x = parameter "x" : f16[s0, 8]  %wide = cast f32 %x
               %normal = normalize rms epsilon=1e-5 %wide  %narrow = cast f16 %normal
               %rows = reshape [{rows}, {depth}] %narrow
               %w = literal f16[{depth}, 3] seed=1  %y = matmul %rows, %w
               return %y"#
        );
        let module = rewritten(&fuse, &body, 2e-3);
        assert_eq!(
            (count(&module, "normalize"), count(&module, "cast")),
            (norms, 2 * norms)
        );
    }
}
