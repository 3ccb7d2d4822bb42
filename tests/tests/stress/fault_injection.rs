//! Fault injection: a Vulkan driver whose calls fail, and a machine without one.

use tachylite::{Decoder, ErrorKind, Result, Session, Target, Tensor};
use tachylite_tests::language_model::{Oracle, Values, language_model, tokens};
use tachylite_tests::{compile, gpu, only, run};
use tachylite_vulkan::testing::FaultInjector;

use crate::{layer, run_layer};

#[test]
fn memory_may_run_out_at_any_allocation() -> Result<()> {
    let (injector, Some(gpu)) = (FaultInjector::begin(), gpu()) else {
        return Ok(());
    };
    for allocations in 0.. {
        let session = layer(&only(&gpu))?;
        injector.run_out_of_memory_after(Some(allocations));
        // The second size outgrows the memory of the first.
        let outcome = run_layer(&session, 8).and_then(|()| run_layer(&session, 150_000));
        injector.run_out_of_memory_after(None);
        let Err(error) = outcome else {
            assert!(allocations >= 4, "only {allocations} allocations were made");
            break;
        };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        run_layer(&session, 8)?;
        drop(session);
        assert_eq!(injector.allocated_bytes(), 0);
    }
    Ok(())
}

#[test]
fn a_sequence_outlives_running_out_of_memory() -> anyhow::Result<()> {
    let (injector, Some(gpu)) = (FaultInjector::begin(), gpu()) else {
        return Ok(());
    };
    let model = language_model(Values::Recurrent);
    let (first, more) = (tokens(5, 0), tokens(400, 1));
    for allocations in 0.. {
        let session = Session::new(&model, &only(&gpu))?;
        let (mut decoder, mut oracle) = (Decoder::new(&session)?, Oracle::new(&model)?);
        oracle.check(&first, decoder.feed(&first)?)?;
        injector.run_out_of_memory_after(Some(allocations));
        let outcome = decoder.feed(&more);
        injector.run_out_of_memory_after(None);
        let Err(error) = outcome else {
            assert!(allocations >= 2, "only {allocations} allocations were made");
            break;
        };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        oracle.check(&[7, 8], decoder.feed(&[7, 8])?)?;
    }
    Ok(())
}

#[test]
fn a_device_may_be_lost_at_any_call_and_a_new_session_opens_it_again() -> Result<()> {
    let (injector, Some(gpu)) = (FaultInjector::begin(), gpu()) else {
        return Ok(());
    };
    for calls in 0.. {
        let session = layer(&only(&gpu))?;
        injector.lose_a_device_after(Some(calls));
        let outcome = run_layer(&session, 8);
        injector.lose_a_device_after(None);
        let Err(error) = outcome else {
            assert!(calls >= 2, "the weights and the run took {calls} calls");
            break;
        };
        for error in [error, run_layer(&session, 8).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Device);
            assert!(error.to_string().contains("was lost"), "{error}");
        }
        // The old session still holds the lost device.
        run_layer(&layer(&only(&gpu))?, 8)?;
        run_layer(&layer(&only(&Target::cpu()))?, 8)?;
        drop(session);
        assert_eq!(injector.allocated_bytes(), 0);
    }
    Ok(())
}

/// A process looks for the loader once, so this test runs itself in another. There, the first file
/// of the loader's name is not a library.
#[test]
#[cfg(target_os = "linux")]
fn without_a_loader_the_model_runs_on_cpu() -> anyhow::Result<()> {
    const IS_CHILD: &str = "TACHYLITE_TEST_HAS_NO_LOADER";
    if std::env::var_os(IS_CHILD).is_some() {
        let error = layer(&only(&Target::gpu())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("Vulkan loader"), "{error}");
        let session = layer(&tachylite::Options::new())?;
        assert_eq!(session.targets()[0].name, "cpu");
        return Ok(run_layer(&session, 8)?);
    }
    let _turn = FaultInjector::begin();
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("libvulkan.so.1"), "")?;
    let output = std::process::Command::new(std::env::current_exe()?)
        .arg("without_a_loader")
        .env(IS_CHILD, "1")
        .env("LD_LIBRARY_PATH", folder.path())
        .output()?;
    let report = String::from_utf8(output.stdout)?;
    assert!(report.contains("ok. 1 passed"), "{report}");
    Ok(())
}

/// A software device is taken to do some GFLOP/s, so this one matmul is a long kernel there.
#[test]
fn a_long_kernel_is_spread_over_submissions() -> Result<()> {
    const SIZE: usize = 1024;
    let (injector, Some(gpu)) = (FaultInjector::begin(), gpu()) else {
        return Ok(());
    };
    let text = r#"module main {
        %x = parameter "x" : f32[s0, s0]
        %y = matmul %x, %x
        return %y
    }"#;
    let on_gpu = compile(text, &only(&gpu))?;
    let on_cpu = compile(text, &only(&Target::cpu()))?;
    let submissions = |size: usize| {
        let elements = (0..size * size).map(|index| (index % 7) as f32 - 3.0);
        let inputs = [Tensor::new([size, size], Vec::from_iter(elements))?];
        let before = injector.submissions();
        // Sums of small integers are exact in any order.
        assert!(run(&on_gpu, &inputs)? == run(&on_cpu, &inputs)?);
        Result::<_>::Ok(injector.submissions() - before)
    };
    assert_eq!(submissions(64)?, 1);
    let long = submissions(SIZE - 3)?;
    assert!(long >= 4 || !tachylite::gpus()?[0].is_software, "{long}");
    Ok(())
}
