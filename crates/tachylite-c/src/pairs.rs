//! `OrtKeyValuePairs`: a map of strings that C reads as two arrays.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use ort_sys::OrtKeyValuePairs;

use crate::abi::{Array, Out, c_string, handles};
use crate::status::Result;

pub type Texts<'call> = Array<'call, *const *const c_char>;

#[derive(Default)]
pub struct Pairs {
    entries: BTreeMap<CString, CString>,
    /// These point into `entries`.
    keys: Vec<*const c_char>,
    values: Vec<*const c_char>,
}

handles!(Pairs: OrtKeyValuePairs);

// SAFETY: the pointers are to strings that it owns.
unsafe impl Send for Pairs {}
// SAFETY: as above.
unsafe impl Sync for Pairs {}

impl Pairs {
    fn index(&mut self) {
        let pointers = |(key, value): (&CString, &CString)| (key.as_ptr(), value.as_ptr());
        (self.keys, self.values) = self.entries.iter().map(pointers).unzip();
    }
}

impl<Key: AsRef<str>, Text: AsRef<str>> FromIterator<(Key, Text)> for Pairs {
    fn from_iter<Items: IntoIterator<Item = (Key, Text)>>(items: Items) -> Self {
        let owned = |(key, value): (Key, Text)| (c_string(key.as_ref()), c_string(value.as_ref()));
        let mut pairs = Self {
            entries: items.into_iter().map(owned).collect(),
            ..Self::default()
        };
        pairs.index();
        pairs
    }
}

/// Pairs that a caller passes as two arrays.
pub fn read(keys: Texts, values: Texts, count: usize) -> Result<BTreeMap<String, String>> {
    let pairs = (keys.read::<&str>(count)?.into_iter()).zip(values.read::<&str>(count)?);
    Ok(pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect())
}

pub fn create(out: Out<*mut OrtKeyValuePairs>) -> Result {
    out.set(Box::<Pairs>::default());
    Ok(())
}

pub fn add(pairs: &mut Pairs, key: &CStr, value: &CStr) -> Result {
    if !key.is_empty() {
        pairs.entries.insert(key.into(), value.into());
        pairs.index();
    }
    Ok(())
}

pub fn remove(pairs: &mut Pairs, key: &CStr) -> Result {
    pairs.entries.remove(key);
    pairs.index();
    Ok(())
}

pub fn get<'a>(pairs: &'a Pairs, key: &CStr) -> Result<Option<&'a CStr>> {
    Ok(pairs.entries.get(key).map(CString::as_c_str))
}

pub fn get_all(
    pairs: &Pairs,
    keys: Out<*const *const c_char>,
    values: Out<*const *const c_char>,
    count: Out<usize>,
) -> Result {
    keys.set(pairs.keys.as_ptr());
    values.set(pairs.values.as_ptr());
    count.set(pairs.keys.len());
    Ok(())
}
