//! The name of a file on the Hub.
//!
//! Every part of an address ends up in a path on disk, so none may lead out of its folder.

use std::fmt;

use percent_encoding::percent_decode_str;

use super::Error;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address {
    pub owner: String,
    pub repository: String,
    pub revision: String,
    pub path: String,
}

impl Address {
    pub fn parse(name: &str) -> Result<Self, Error> {
        Self::split(name).ok_or_else(|| Error::Name(name.to_owned()))
    }

    /// The address of a file, a folder or a whole repository, whose path is empty.
    #[cfg(feature = "text")]
    pub fn parse_folder(name: &str) -> Result<Self, Error> {
        let inside = Self::split(&format!("{}/file", name.trim_end_matches('/')));
        let mut address = inside.ok_or_else(|| Error::Name(name.to_owned()))?;
        address.path.truncate(address.path.rfind('/').unwrap_or(0));
        Ok(address)
    }

    fn split(name: &str) -> Option<Self> {
        let (owner, rest) = name.split_once('/')?;
        let (repository, revision, path) = match rest.split_once('@') {
            Some((repository, rest)) if !repository.contains('/') => {
                let (revision, path) = split_revision(rest)?;
                (repository, revision, path)
            }
            _ => rest
                .split_once('/')
                .map(|(repository, path)| (repository, "main", path))?,
        };
        let revision = percent_decode_str(revision).decode_utf8().ok()?;
        let mut parts = [owner, repository]
            .into_iter()
            .chain(revision.split('/'))
            .chain(path.split('/'));
        parts.all(is_file_name).then(|| Self {
            owner: owner.to_owned(),
            repository: repository.to_owned(),
            revision: revision.to_string(),
            path: path.to_owned(),
        })
    }

    /// The file at `location`, relative to this one's folder, in `commit`.
    pub fn beside(&self, location: &str, commit: &str) -> Result<Self, Error> {
        let mut parts: Vec<&str> = self.path.split('/').collect();
        parts.pop();
        parts.extend(location.split('/').filter(|&part| part != "."));
        let (owner, repository, path) = (&self.owner, &self.repository, parts.join("/"));
        Self::split(&format!("{owner}/{repository}@{commit}/{path}")).ok_or_else(|| {
            Error::Model(format!(
                "{self} keeps data outside its folder, in {location:?}"
            ))
        })
    }

    pub fn names_a_commit(&self) -> bool {
        is_hash(&self.revision, 40)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}/{}/{}",
            self.owner, self.repository, self.path
        )
    }
}

/// Splits `REVISION/PATH`. Only the Hub's own references may have slashes that are not escaped.
fn split_revision(text: &str) -> Option<(&str, &str)> {
    let is_reference = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
    let (end, _) = (text.match_indices('/')).nth(if is_reference { 2 } else { 0 })?;
    Some((&text[..end], &text[end + 1..]))
}

/// Whether `text` names an entry of the folder that it is joined to, on every platform.
pub(super) fn is_file_name(text: &str) -> bool {
    // Windows drops the dots and spaces at the end of a name.
    !text.trim_end_matches(['.', ' ']).is_empty()
        && !text.contains(|letter: char| letter.is_control() || "/\\:".contains(letter))
}

pub(super) fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_is_optional() {
        let plain = Address::parse("owner/repo/onnx/model@2.onnx").unwrap();
        assert_eq!(
            (&*plain.revision, &*plain.path),
            ("main", "onnx/model@2.onnx")
        );
        let tagged = Address::parse("owner/repo@v1/model.onnx").unwrap();
        assert_eq!((&*tagged.repository, &*tagged.revision), ("repo", "v1"));
    }

    #[test]
    fn no_part_may_leave_its_folder() {
        for name in [
            "o/r",
            "o/r/",
            "o/r/../x",
            "o/../x",
            "o/r@../x",
            "/r/x",
            "o/r/a\\b",
            "o/r//x",
            "o/r/.. /x",
            "o/r/...",
            "o/r/C:x",
            "o/r@..%2F..%2Fx/y",
            "o/r@%2Fx/y",
            "o/r@refs/pr/../y",
            "o/r@a%5Cb/y",
            "o/r@refs/pr/1",
        ] {
            assert!(Address::parse(name).is_err(), "{name}");
        }
        let model = Address::parse("o/r/onnx/model.onnx").unwrap();
        assert_eq!(
            model.beside("./w/0.bin", "abc").unwrap().path,
            "onnx/w/0.bin"
        );
        assert!(model.beside("../w.bin", "abc").is_err());
        assert!(model.beside("/w.bin", "abc").is_err());
    }
}
