//! Guard pages catch an overrun of one element. A child process runs a matmul whose microkernel
//! reads just outside one of its buffers.

use std::env;
use std::process::{Command, ExitStatus};

use tachylite_ir::{Module, Sizes, Tensor};
use tachylite_target::{Data, Target};

use crate::microkernels::TileArgs;
use crate::microkernels::gemm::emulated::BEFORE_RUN;
use crate::{Cpu, Options, Side};

/// Every buffer is one square tile.
const LEN: isize = 16 * 16;

/// Tells the child a kind of buffer, and the element to read.
const PROBE: &str = "TACHYLITE_TEST_PROBE";

fn probe() -> Option<(String, isize)> {
    let text = env::var(PROBE).ok()?;
    let (buffer, element) = text.split_once(' ')?;
    Some((buffer.to_owned(), element.parse().ok()?))
}

fn read_element(args: &TileArgs) {
    let (buffer, element) = probe().unwrap();
    // Only the second matmul has a residual.
    let start = match (&*buffer, args.post_ops.residual) {
        ("temporary", None) | ("output", Some(_)) => args.post_ops.output.start,
        ("input", Some(residual)) => residual.start,
        ("weights", _) => args.weights.start,
        // SAFETY: the first row has an entry, which points to the packed LHS.
        ("scratch", _) => unsafe { *args.taps.table.start }.cast_mut(),
        _ => return,
    };
    // SAFETY: the element is in the buffer, or on a guard page where the read ends the process.
    unsafe { start.wrapping_offset(element).read_volatile() };
}

fn run_matmuls(side: Side) {
    let text = r#"module main { %x = parameter "x" : f32[16, 16] %w = literal f32[16, 16] seed=1
        %first = matmul %x, %w %second = matmul %first, %w %y = add %second, %x return %y }"#;
    let (module, sizes): (Module, _) = (text.parse().unwrap(), Sizes::default());
    let options = Options {
        guard_pages: Some(side),
        ..Options::default()
    };
    let executable = Cpu::new(options).unwrap().compile(&module, &sizes).unwrap();
    let input = Tensor::new([16, 16], vec![1.0_f32; LEN as usize]).unwrap();
    (executable
        .bind(&sizes)
        .unwrap()
        .run(&[Data::Host(input)], &[], None))
    .unwrap();
}

fn child(buffer: &str, element: isize) -> ExitStatus {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("an_overrun_of_one_element_is_a_crash");
    // A core dump, if the system makes any, stays out of the repository.
    command.current_dir(env::temp_dir());
    command.env(PROBE, format!("{buffer} {element}"));
    command.output().unwrap().status
}

/// A signal leaves no exit code, and an exception of Windows leaves its own.
fn is_crash(status: ExitStatus) -> bool {
    const ACCESS_VIOLATION: u32 = 0xc000_0005;
    status.code() == cfg!(windows).then_some(ACCESS_VIOLATION.cast_signed())
}

#[test]
fn an_overrun_of_one_element_is_a_crash() {
    if let Some((_, element)) = probe() {
        BEFORE_RUN.set(read_element).unwrap();
        return run_matmuls(if element <= 0 { Side::Start } else { Side::End });
    }
    for buffer in ["input", "output", "temporary", "weights", "scratch"] {
        for (inside, outside) in [(0, -1), (LEN - 1, LEN)] {
            assert!(child(buffer, inside).success(), "{buffer}[{inside}]");
            assert!(is_crash(child(buffer, outside)), "{buffer}[{outside}]");
        }
    }
}
