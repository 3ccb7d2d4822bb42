//! The name of a file on the Hub.
//!
//! Every part of an address ends up in a path on disk, so none may lead out of its folder.

use std::fmt;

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

    fn split(name: &str) -> Option<Self> {
        let (owner, rest) = name.split_once('/')?;
        let (repository, path) = rest.split_once('/')?;
        let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
        let mut parts = [owner, repository, revision]
            .into_iter()
            .chain(path.split('/'));
        parts.all(is_file_name).then(|| Self {
            owner: owner.to_owned(),
            repository: repository.to_owned(),
            revision: revision.to_owned(),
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

/// Whether `text` names an entry of the folder that it is joined to, on every platform.
pub(super) fn is_file_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..")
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
            "o/r", "o/r/", "o/r/../x", "o/../x", "o/r@../x", "/r/x", "o/r/a\\b", "o/r//x",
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
