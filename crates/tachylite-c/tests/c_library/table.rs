//! The table as a whole, and the page that lists it.

use std::{env, fs, mem, ptr, slice};

use onnxruntime::{FAMILIES, MISSING, OrtGetApiBase, WITHOUT_EFFECT};
use ort_sys::OrtErrorCode::{ORT_INVALID_ARGUMENT, ORT_NOT_IMPLEMENTED};
use ort_sys::{OrtStatus, OrtStatusPtr};

use crate::heap::LATEST;
use crate::{api, outcome, root};

#[test]
fn every_version_up_to_the_release_is_served() {
    let minor = tachylite::compat::VERSION.split('.').nth(1);
    let newest: u32 = minor.unwrap().parse().unwrap();
    for version in 0..newest + 2 {
        // SAFETY: the table is static.
        let table = unsafe { ((*OrtGetApiBase()).GetApi)(version) };
        assert_eq!(
            table.is_null(),
            version == 0 || version > newest,
            "{version}"
        );
    }
}

#[test]
fn every_entry_survives_null_and_a_missing_one_gives_its_name() {
    type Word = usize;
    type Entry = unsafe extern "C" fn(
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
        Word,
    ) -> *mut OrtStatus;
    let description = format!("{:?}", api());
    let names = Vec::from_iter(
        description
            .split(' ')
            .filter_map(|word| word.strip_suffix(':')),
    );
    assert_eq!(names.len() * size_of::<Entry>(), mem::size_of_val(api()));
    // SAFETY: the table holds only functions. No parameter is a float or a structure, and the ABI lets
    // a caller pass more of them than are read.
    let entries =
        unsafe { slice::from_raw_parts(ptr::from_ref(api()).cast::<Entry>(), names.len()) };

    let mut statuses = 0;
    for (name, entry) in names.into_iter().zip(entries) {
        // SAFETY: as above.
        let result = unsafe { entry(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0) };
        // Not every entry returns a status. One that does has only just allocated it.
        let returns_more =
            name.contains("Release") || ["CreateStatus", "GetBuildInfoString"].contains(&name);
        if result.addr() != LATEST.replace(1) || returns_more {
            continue;
        }
        let (code, message) = outcome(OrtStatusPtr(result)).unwrap_err();
        match MISSING.contains(&name) {
            true => assert!(
                code == ORT_NOT_IMPLEMENTED && message.ends_with(name),
                "{message}"
            ),
            false => assert_eq!(code, ORT_INVALID_ARGUMENT, "{name}"),
        }
        statuses += 1;
    }
    assert!(statuses > 350, "{statuses}");
}

#[test]
fn the_page_lists_the_functions() {
    let section =
        |title: &str, names: &[&str]| format!("\n## {title}\n\n`{}`\n", names.join("`,\n`"));
    let implemented: usize = FAMILIES.iter().map(|(_, names)| names.len()).sum();
    let mut page = format!(
        "# Functions of the C library

The [C library](c.md) implements {implemented} functions of `OrtApi`. Another {} [succeed and have no effect](#without-effect).
The {} that are [not implemented](#not-implemented) return `ORT_NOT_IMPLEMENTED` with their name, or null or zero if they return no status.

`TACHYLITE_BLESS=1 cargo test --workspace --test c_library` generates this page.
",
        WITHOUT_EFFECT.len(),
        MISSING.len()
    );
    page.extend(FAMILIES.iter().map(|(title, names)| section(title, names)));
    page += &section("Without effect", WITHOUT_EFFECT);
    page += &section("Not implemented", MISSING);

    let path = root().join("docs/c-functions.md");
    if env::var_os("TACHYLITE_BLESS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == page,
        "run this with TACHYLITE_BLESS=1"
    );
}
