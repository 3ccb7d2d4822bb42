//! Linux's loader takes the library for any release of onnxruntime.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::library;

const PROGRAM: &str = r#"
#include <stdio.h>
struct Base { void *(*api)(unsigned); const char *(*version)(void); };
struct Base *OrtGetApiBase(void);
void *OrtSessionOptionsAppendExecutionProvider_CUDA(void *, int);
int main(void) {
    void *failure = OrtSessionOptionsAppendExecutionProvider_CUDA(0, 0);
    printf("%s %d", OrtGetApiBase()->version(), failure != 0);
}
"#;

const RELEASE: &str =
    "void OrtGetApiBase() {} void OrtSessionOptionsAppendExecutionProvider_CUDA() {}";

#[test]
fn programs_that_were_linked_against_a_release_start() {
    for (version, soname) in [
        ("1.17.3", "libonnxruntime.so.1.17.3"),
        ("1.31.1", "libonnxruntime.so.1"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("program.c"), PROGRAM).unwrap();
        fs::write(path("release.c"), RELEASE).unwrap();
        fs::write(
            path("versions"),
            format!("VERS_{version} {{ global: Ort*; }};"),
        )
        .unwrap();
        for arguments in [
            format!("-shared release.c -o {soname} -Wl,-soname,{soname},--version-script=versions"),
            format!("program.c ./{soname} -o program -Wl,-rpath,$ORIGIN"),
        ] {
            let status = Command::new("cc")
                .args(arguments.split(' '))
                .current_dir(&folder)
                .status();
            assert!(status.unwrap().success());
        }
        fs::remove_file(path(soname)).unwrap();
        symlink(library(), path(soname)).unwrap();

        let output = Command::new(path("program")).output().unwrap();
        let warnings = String::from_utf8_lossy(&output.stderr);
        let expected = format!("{} 1", tachylite::compat::VERSION);
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            expected,
            "{warnings}"
        );
        // This is where rustc links with LLD, which can define the versions.
        assert!(
            warnings.is_empty() || !cfg!(target_arch = "x86_64"),
            "{warnings}"
        );
    }
}

#[test]
fn unloading_leaves_the_code_of_its_threads_in_place() {
    let path = crate::c_path(&library());
    // SAFETY: loading the library runs nothing.
    unsafe {
        libc::dlclose(libc::dlopen(path.as_ptr(), libc::RTLD_NOW));
        assert!(!libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD).is_null());
    }
}
