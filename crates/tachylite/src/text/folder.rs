//! Which files of a folder make up a model, in the layouts of optimum-onnx and onnxruntime-genai.
//!
//! The rules work on a list of names, so they serve a folder on disk and a repository on the Hub alike.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{self, Path, PathBuf};

use serde_json::{Map, Value};
use tachylite_ir::{Result, bail, ensure, error};
use walkdir::WalkDir;

use crate::arguments::quoted;

pub(super) const GENAI_CONFIG: &str = "genai_config.json";
pub(super) const MODEL_CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
/// Where the processor of a multimodal model keeps its template.
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TOKENIZER: &str = "tokenizer.json";

const CONFIGS: [&str; 7] = [
    GENAI_CONFIG,
    MODEL_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    PROCESSOR_TEMPLATE,
];

/// How the names of a decoder that has a cache begin, best first. The rest of a name, such as
/// `_q4.onnx`, tells the variant.
const DECODERS: [&str; 3] = ["decoder_model_merged", "decoder_with_past_model", "model"];

/// The subfolder in which repositories keep ONNX files, apart from their tokenizer and configs.
const SUBFOLDER: &str = "onnx";

/// A model's files, on disk.
pub(crate) struct Files {
    pub decoder: PathBuf,
    pub(super) encoder: Option<PathBuf>,
    /// The form of an encoder's decoder that has no cache, if that is a file of its own.
    pub(super) first_decoder: Option<PathBuf>,
    pub(super) tokenizer: PathBuf,
    configs: BTreeMap<&'static str, PathBuf>,
}

/// A tree of files, whose names have `/` between folders.
pub(crate) struct Tree<'a> {
    /// What a user writes for its root.
    pub root: String,
    pub names: BTreeSet<String>,
    /// Brings a file to disk.
    pub fetch: &'a mut dyn FnMut(&str) -> Result<PathBuf>,
}

impl Files {
    /// The model that a folder or a decoder's file stands for.
    pub(super) fn find(path: &Path) -> Result<Self> {
        if let Some(name) = path.to_str().and_then(|text| text.strip_prefix("hf:")) {
            #[cfg(feature = "hub")]
            return Self::find(&crate::hub::fetch_text_model(name, |_| {})?);
            #[cfg(not(feature = "hub"))]
            bail!(
                Unsupported,
                "downloading {name:?} needs the cargo feature `hub`"
            );
        }
        let unreadable = |cause| error!(Io, "cannot read {path:?}: {cause}");
        let is_file = fs::metadata(path).map_err(unreadable)?.is_file();
        // Links stay as they are, since the Hub's cache is made of them.
        let path = path::absolute(path).map_err(unreadable)?;
        let mut root = path.clone();
        if is_file {
            root.pop();
        }
        if root.ends_with(SUBFOLDER) {
            root.pop();
        }
        let mut tree = Tree {
            root: root.display().to_string(),
            names: names_in(&root),
            fetch: &mut |name| Ok(root.join(name)),
        };
        tree.model_at(&name_below(&root, &path))
    }

    pub(super) fn config(&self, name: &str) -> Option<&Path> {
        self.configs.get(name).map(PathBuf::as_path)
    }
}

/// The files of a folder, as deep as genai's repositories keep their variants.
pub(crate) fn names_in(root: &Path) -> BTreeSet<String> {
    let entries = WalkDir::new(root).max_depth(3).follow_links(true);
    let files = (entries.into_iter().flatten()).filter(|entry| entry.file_type().is_file());
    files.map(|file| name_below(root, file.path())).collect()
}

fn name_below(root: &Path, path: &Path) -> String {
    let parts = path.iter().skip(root.iter().count());
    Vec::from_iter(parts.map(|part| part.to_string_lossy())).join("/")
}

impl Tree<'_> {
    /// Fetches the model that a folder or a decoder's file stands for. The root's name is empty.
    pub fn model_at(&mut self, name: &str) -> Result<Files> {
        let decoder = match self.names.contains(name) {
            true => name.to_owned(),
            false => self.decoder_in(name)?,
        };
        let (folder, file) = split(&decoder);
        let mut homes = vec![folder];
        if let (parent, SUBFOLDER) = split(folder) {
            homes.push(parent);
        }
        let find = |file: &str| {
            let mut names = homes.iter().map(|home| join(home, file));
            names.find(|name| self.names.contains(name))
        };
        let Some(tokenizer) = find(TOKENIZER) else {
            let decoder = join(&self.root, &decoder);
            bail!(
                InvalidModel,
                "{decoder:?} has no {TOKENIZER} beside it, which transformers' `save_pretrained` writes"
            );
        };
        let configs = CONFIGS.map(|config| Some((config, find(config)?)));

        let variant = variant_of(file).map_or(".onnx", |(_, variant)| variant);
        let encoder = match self.genai_file(folder, "encoder")? {
            Some(encoder) => Some(encoder),
            None if file.starts_with("decoder") => self.part(folder, "encoder_model", variant)?,
            None => None,
        };
        let first_decoder = match encoder.is_some() && file.starts_with("decoder_with_past") {
            true => self.part(folder, "decoder_model", variant)?,
            false => None,
        };
        let fetch = &mut *self.fetch;
        let configs = configs.into_iter().flatten();
        let configs = configs.map(|(config, name)| Ok((config, fetch(&name)?)));
        Ok(Files {
            configs: configs.collect::<Result<_>>()?,
            tokenizer: fetch(&tokenizer)?,
            encoder: encoder.as_deref().map(&mut *fetch).transpose()?,
            first_decoder: first_decoder.as_deref().map(&mut *fetch).transpose()?,
            decoder: fetch(&decoder)?,
        })
    }

    /// The decoder that genai's config names, or else the plain variant, or else the only one.
    fn decoder_in(&mut self, folder: &str) -> Result<String> {
        let homes = [folder.to_owned(), join(folder, SUBFOLDER)];
        let mut variants = BTreeMap::new();
        for home in &homes {
            if let Some(decoder) = self.genai_file(home, "decoder")? {
                return Ok(decoder);
            }
            for name in self.names.iter().filter(|name| split(name).0 == home) {
                if let Some((rank, variant)) = variant_of(split(name).1) {
                    let best = variants.entry(variant.to_owned());
                    let best = best.or_insert((rank, name.clone()));
                    *best = best.clone().min((rank, name.clone()));
                }
            }
            if let Some((_, plain)) = variants.remove(".onnx") {
                return Ok(plain);
            }
        }
        let mut choices = Vec::from_iter(variants.into_values().map(|(_, name)| name));
        let inside = join(folder, "");
        let nested = self.names.iter().filter(|name| name.starts_with(&inside));
        let configs = nested.filter(|name| split(name).1 == GENAI_CONFIG);
        choices.extend(configs.map(|name| split(name).0.to_owned()));
        let place = join(&self.root, folder);
        let place = place.trim_end_matches('/');
        match &choices[..] {
            [only] if self.names.contains(only) => Ok(only.clone()),
            [only] => self.decoder_in(only),
            [] => bail!(
                InvalidModel,
                "{place:?} has no {GENAI_CONFIG}, model.onnx, decoder_model_merged.onnx or \
                 decoder_with_past_model.onnx; name the decoder's file, or export one with \
                 optimum-onnx or onnxruntime-genai"
            ),
            _ => bail!(
                InvalidInput,
                "{place:?} has several models; add one of these to its path: {}",
                quoted(choices.iter().map(|name| &name[inside.len()..]))
            ),
        }
    }

    /// Another part of an encoder-decoder, in the decoder's variant. `None` if there is none in any.
    fn part(&self, folder: &str, part: &str, variant: &str) -> Result<Option<String>> {
        let start = join(folder, part);
        let name = format!("{start}{variant}");
        if !self.names.iter().any(|name| name.starts_with(&start)) {
            return Ok(None);
        }
        self.existing(name).map(Some)
    }

    /// The file that genai's config names for a part, if the folder has such a config and it does.
    fn genai_file(&mut self, folder: &str, part: &str) -> Result<Option<String>> {
        let config = join(folder, GENAI_CONFIG);
        if !self.names.contains(&config) {
            return Ok(None);
        }
        let path = (self.fetch)(&config)?;
        let config = Value::Object(read_json(&path)?);
        let file = config["model"][part]["filename"].as_str();
        ensure!(
            file.is_some() || part != "decoder",
            InvalidModel,
            "{path:?} has no model.decoder.filename"
        );
        // Only a name in the list is accepted, so a config cannot lead out of the tree.
        let name = file.map(|file| join(folder, file.trim_start_matches("./")));
        name.map(|name| self.existing(name)).transpose()
    }

    fn existing(&self, name: String) -> Result<String> {
        ensure!(
            self.names.contains(&name),
            InvalidModel,
            "the model's file {:?} is missing",
            join(&self.root, &name)
        );
        Ok(name)
    }
}

/// For a decoder's file, its form's place in [`DECODERS`] and the rest of its name.
fn variant_of(file: &str) -> Option<(usize, &str)> {
    let mut forms = DECODERS.iter().enumerate();
    (forms.find_map(|(rank, start)| Some((rank, file.strip_prefix(start)?))))
        .filter(|(_, variant)| variant.ends_with(".onnx"))
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

fn join(folder: &str, name: &str) -> String {
    match folder {
        "" => name.to_owned(),
        _ => format!("{folder}/{name}"),
    }
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path);
    let text = text.map_err(|cause| error!(Io, "cannot read {path:?}: {cause}"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(super) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| error!(InvalidModel, "{path:?} is not a JSON object: {cause}"))
}
