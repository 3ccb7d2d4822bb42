//! What onnxruntime cannot be asked: Tachylite's settings, its GPU, and what the header leaves open.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::{env, fs};

use ort_sys::OrtErrorCode::*;
use ort_sys::*;
use tachylite::{DType, Extent, Options, Program};

use crate::{Outcome, c_path, call, check, get, is_alone, outcome, over, root};

fn open(path: &Path, prepare: impl FnOnce(*mut OrtSessionOptions)) -> Outcome<*mut OrtSession> {
    let environment = get!(CreateEnv(
        OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR,
        c"tests".as_ptr()
    ));
    let (options, path, mut session) = (get!(CreateSessionOptions()), c_path(path), null_mut());
    prepare(options);
    let status = call!(CreateSession(
        environment,
        path.as_ptr(),
        options,
        &mut session
    ));
    call!(ReleaseSessionOptions(options));
    call!(ReleaseEnv(environment));
    outcome(status).map(|()| session)
}

/// The example that subtracts the second column of `x` from the first.
pub struct Dense(*mut OrtSession);

impl Dense {
    fn with(prepare: impl FnOnce(*mut OrtSessionOptions)) -> Outcome<Self> {
        open(
            &root().join("crates/tachylite/examples/dense.onnx"),
            prepare,
        )
        .map(Self)
    }

    pub fn open(entries: &[(&CStr, &CStr)]) -> Outcome<Self> {
        Self::with(|options| {
            for (key, value) in entries {
                check!(AddSessionConfigEntry(options, key.as_ptr(), value.as_ptr()));
            }
        })
    }

    pub fn run(&self) -> [f32; 1] {
        let (mut x, mut y) = ([5.0, 2.0], null_mut());
        let (input, names) = (over(&mut x, &[1, 2]), [c"x", c"y"].map(CStr::as_ptr));
        check!(Run(
            self.0,
            null(),
            &names[0],
            &input.cast_const(),
            1,
            &names[1],
            1,
            &mut y
        ));
        let data = get!(GetTensorMutableData(y));
        // SAFETY: the output has one element.
        let result = unsafe { *data.cast() };
        call!(ReleaseValue(input));
        call!(ReleaseValue(y));
        result
    }
}

impl Drop for Dense {
    fn drop(&mut self) {
        call!(ReleaseSession(self.0));
    }
}

/// Adds a line to the `Mutex<String>` that is its parameter.
unsafe extern "system" fn log(
    lines: *mut c_void,
    _: OrtLoggingLevel,
    _: *const c_char,
    id: *const c_char,
    _: *const c_char,
    message: *const c_char,
) {
    // SAFETY: a logger gets strings.
    let [id, message] = [id, message].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    // SAFETY: as its callers arrange.
    let lines = unsafe { &*lines.cast::<Mutex<String>>() };
    *lines.lock().unwrap() += &format!("{id}: {message}\n");
}

#[test]
fn the_environments_logger_gets_the_compilers_events_at_its_severity() {
    if !is_alone("the_environments_logger") {
        return;
    }
    let (lines, quiet) = (
        Mutex::new(String::new()),
        OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING,
    );
    let parameter = (&raw const lines).cast_mut().cast();
    let environment = get!(CreateEnvWithCustomLogger(
        log,
        parameter,
        quiet,
        c"all".as_ptr()
    ));
    let logged = || {
        Dense::open(&[]).unwrap().run();
        std::mem::take(&mut *lines.lock().unwrap())
    };
    assert_eq!(logged(), "");
    check!(UpdateEnvWithCustomLogLevel(
        environment,
        OrtLoggingLevel::ORT_LOGGING_LEVEL_VERBOSE
    ));
    assert!(logged().contains("all: plan cache miss"));
    call!(ReleaseEnv(environment));
    assert_eq!(logged(), "");
}

#[test]
fn config_entries_choose_the_targets_and_the_log_says_which() {
    let lines = Mutex::new(String::new());
    let session = Dense::with(|options| {
        check!(SetUserLoggingFunction(
            options,
            log,
            (&raw const lines).cast_mut().cast()
        ));
        check!(SetSessionLogSeverityLevel(options, 1));
        check!(SetSessionLogId(options, c"mine".as_ptr()));
        check!(AddSessionConfigEntry(
            options,
            c"tachylite.targets".as_ptr(),
            c"ref".as_ptr()
        ));
    });
    assert_eq!(session.unwrap().run(), [3.0]);
    let lines = lines.lock().unwrap();
    assert!(lines.starts_with("mine: a session runs on ref"), "{lines}");

    let (code, message) = Dense::open(&[(c"tachylite.precision", c"f13")])
        .err()
        .unwrap();
    assert!(
        code == ORT_INVALID_ARGUMENT && message.contains("tachylite.precision"),
        "{message}"
    );
}

#[test]
fn paths_may_be_long_and_in_any_script() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join(["модель 🙂"; 30].join("/"));
    fs::create_dir_all(&folder).unwrap();
    let [saved, prefix] = ["保存", "測定"].map(|name| c_path(&folder.join(name)));
    let session = Dense::with(|options| {
        check!(SetOptimizedModelFilePath(options, saved.as_ptr()));
        check!(EnableProfiling(options, prefix.as_ptr()));
    });
    let (session, host) = (session.unwrap(), get!(GetAllocatorWithDefaultOptions()));
    assert_eq!(session.run(), [3.0]);

    // This path comes back as UTF-8 on every system.
    let profile = get!(SessionEndProfiling(session.0, host));
    // SAFETY: it is a C string.
    let profile = Path::new(unsafe { CStr::from_ptr(profile) }.to_str().unwrap());
    assert!(profile.starts_with(&folder) && profile.is_file());
    let reopened = Dense(open(&folder.join("保存"), |_| ()).unwrap());
    assert_eq!(reopened.run(), [3.0]);
}

#[test]
fn a_gpus_provider_is_accepted_on_any_machine() {
    let session = Dense::with(|options| {
        let settings = get!(CreateCUDAProviderOptions());
        check!(UpdateCUDAProviderOptions(
            settings,
            &c"device_id".as_ptr(),
            &c"0".as_ptr(),
            1
        ));
        check!(SessionOptionsAppendExecutionProvider_CUDA_V2(
            options, settings
        ));
        call!(ReleaseCUDAProviderOptions(settings));

        let settings = get!(CreateROCMProviderOptions());
        check!(SessionOptionsAppendExecutionProvider_ROCM(
            options, settings
        ));
        call!(ReleaseROCMProviderOptions(settings));
        check!(SessionOptionsAppendExecutionProvider(
            options,
            c"WebGPU".as_ptr(),
            null(),
            null(),
            0
        ));
    });
    assert_eq!(session.unwrap().run(), [3.0]);
}

#[test]
fn an_output_that_is_bound_to_the_gpu_stays_there() {
    if env::var_os("TACHYLITE_REQUIRE_GPU").is_none() && tachylite::gpus().is_err() {
        return;
    }
    let session = Dense::open(&[(c"tachylite.targets", c"gpu")]).unwrap();
    let (allocator, memory) = (
        OrtAllocatorType::OrtDeviceAllocator,
        OrtMemType::OrtMemTypeDefault,
    );
    let gpu = get!(CreateMemoryInfo(c"Cuda".as_ptr(), allocator, 0, memory));
    let (binding, mut x, mut y) = (
        get!(CreateIoBinding(session.0)),
        [5.0, 2.0, 9.0, 1.0],
        [0.0; 2],
    );
    let (input, copy) = (over(&mut x, &[2, 2]), over(&mut y, &[2, 1]).cast_const());
    check!(BindInput(binding, c"x".as_ptr(), input));
    check!(BindOutputToDevice(binding, c"y".as_ptr(), gpu));
    check!(RunWithBinding(session.0, null(), binding));

    let (host, mut outputs) = (get!(GetAllocatorWithDefaultOptions()), null_mut());
    assert_eq!(get!(GetBoundOutputValues(binding, host, &mut outputs)), 1);
    // SAFETY: there is one.
    let output = unsafe { *outputs };
    let place = get!(GetTensorMemoryInfo(output));
    assert_eq!(get!(CompareMemoryInfo(place, gpu)), 0);
    let address = outcome(call!(GetTensorMutableData(output, &mut null_mut())));
    assert_eq!(address.unwrap_err().0, ORT_NOT_IMPLEMENTED);
    let environment = get!(CreateEnv(OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR, null()));
    check!(CopyTensors(
        environment,
        &output.cast_const(),
        &mut { copy },
        null_mut(),
        1
    ));
    assert_eq!(y, [3.0, 8.0]);
    call!(ReleaseValue(output));
    call!(ReleaseIoBinding(binding));
}

#[test]
fn outputs_may_overwrite_the_inputs_that_other_outputs_come_from() {
    let mut program = Program::new();
    let main = program.main();
    let [a, b] = ["a", "b"].map(|name| {
        program
            .add_parameter(main, name, DType::F32, &[Extent::Fixed(2)])
            .unwrap()
    });
    program.add_return(main, &[b, a]).unwrap();
    let saved = tachylite::Session::new(program, &Options::new()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    saved.save(folder.path().join("exchange")).unwrap();

    let session = open(&folder.path().join("exchange"), |_| ()).unwrap();
    let host = get!(GetAllocatorWithDefaultOptions());
    let outputs = [0, 1].map(|index| get!(SessionGetOutputName(session, index, host)).cast_const());
    let (mut a, mut b, inputs) = ([1.0, 2.0], [3.0, 4.0], [c"a", c"b"].map(CStr::as_ptr));
    let mut values = [over(&mut a, &[2]), over(&mut b, &[2])];
    let values = values.as_mut_ptr();
    check!(Run(
        session,
        null(),
        inputs.as_ptr(),
        values.cast(),
        2,
        outputs.as_ptr(),
        2,
        values
    ));
    assert_eq!([a, b], [[3.0, 4.0], [1.0, 2.0]]);
}

#[test]
fn a_damaged_adapter_is_refused_or_read_but_never_overrun() {
    #[rustfmt::skip]
    let words: [u32; 26] = [
        20, u32::from_le_bytes(*b"TORT"),
        0x000c_000c, 0x0000_0004, 0x0008_0000, // The root's vtable.
        12, 1, 4, 1, 16,                       // The root, and its list of one parameter.
        0x0014_000c, 0x0008_0004, 0x0010_000c, // The parameter's vtable.
        12, 16, 20, 1, 24,                     // The parameter.
        1, u32::from(b'w'), 1, 1, 0, 4, 0, 0,  // Its name, dims and bytes.
    ];
    let whole = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let read = |file: &[u8]| {
        let mut adapter = null_mut();
        let status = call!(CreateLoraAdapterFromArray(
            file.as_ptr().cast(),
            file.len(),
            null_mut(),
            &mut adapter
        ));
        call!(ReleaseLoraAdapter(adapter));
        outcome(status).map_err(|(code, _)| code)
    };
    assert_eq!(read(&whole), Ok(()));
    for position in 0..100 {
        assert_eq!(read(&whole[..position]), Err(ORT_FAIL));
        for byte in [0, 0x7f, 0xff] {
            let mut damaged = whole.clone();
            damaged[position] = byte;
            assert!(matches!(read(&damaged), Ok(()) | Err(ORT_FAIL)));
        }
    }
}
