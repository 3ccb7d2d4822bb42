//! Channels stay last from one convolution to the next.

use tachylite_ir::{Module, Result};
use tachylite_passes::{move_channels_last, sink_transposes};

use crate::check::snapshot;

fn lay_out(module: &Module) -> Result<Module> {
    sink_transposes(&move_channels_last(module)?)
}

/// `%y`, a convolution's result of type `f32[s0, 8, 16, 16]`, and the weights `%w` for another.
const CONVOLVED: &str = r#"
    %x = parameter "x" : f32[s0, 8, 16, 16]
    %w = literal f32[8, 8, 3, 3] seed=1
    %y = conv channels_first size=[3, 3] padding=[1:1, 1:1] %x, %w"#;

#[test]
fn a_convolution_is_wrapped_in_transposes() {
    snapshot!(move_channels_last, format!("{CONVOLVED} return %y"));
}

#[test]
fn transposes_cancel_across_the_operators_between_layers() {
    snapshot!(
        lay_out,
        format!(
            "{CONVOLVED}
             %sum = add %x, %y
             %pooled = window_reduce max size=[1, 1, 2, 2] stride=[1, 1, 2, 2] %sum
             %padded = pad padding=[0:0, 0:0, 1:0, 0:0] value=1.0 %pooled
             %part = slice axis=1 start=0 length=4 %padded
             %negated = neg %part
             %joined = concat axis=1 %part, %negated
             %z = conv channels_first size=[3, 3] %joined, %w
             %mean = reduce mean axes=[2, 3] %z
             return %mean"
        )
    );
}

#[test]
fn a_reduction_of_everything_reads_in_memory_order() {
    snapshot!(
        lay_out,
        r#"%heads = parameter "heads" : f32[3, s0, 4]
           %tokens = transpose [1, 0, 2] %heads  %joined = reshape [s0, 12] %tokens
           %peak = reduce max axes=[0, 1] %joined
           return %peak"#
    );
}

#[test]
fn upsampling_keeps_channels_last() {
    snapshot!(
        lay_out,
        format!(
            "{CONVOLVED}
             %spread = reshape [s0, 8, 16, 1, 16, 1] %y
             %repeated = broadcast [s0, 8, 16, 2, 16, 2] %spread
             %large = reshape [s0, 8, 32, 32] %repeated
             %z = conv channels_first size=[3, 3] %large, %w
             return %z"
        )
    );
}

#[test]
fn an_activation_moves_in_front_of_depth_to_space() {
    snapshot!(
        lay_out,
        format!(
            "{CONVOLVED}
             %blocks = reshape [s0, 2, 2, 2, 16, 16] %y
             %moved = transpose [0, 3, 4, 1, 5, 2] %blocks
             %large = reshape [s0, 2, 32, 32] %moved
             %z = abs %large
             return %z"
        )
    );
}

#[test]
fn a_group_norm_reads_in_the_order_of_memory() {
    snapshot!(
        lay_out,
        format!(
            "{CONVOLVED}
             %groups = reshape [s0, 2, 1024] %y
             %normal = normalize layer epsilon=1e-5 %groups
             %restored = reshape [s0, 8, 16, 16] %normal
             %z = conv channels_first size=[3, 3] %restored, %w
             return %z"
        )
    );
}
