//! `tachylite generate`

mod chat;
mod printer;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use tachylite::text::{Message, Prompt, Speech, TextModel};
use tachylite::{GenerationOptions, Options};

use self::printer::Printer;
use crate::arguments::{CompileArguments, report_fallbacks};
use crate::model;
use crate::tensor_file::{self, Contents};

#[derive(Args)]
pub struct Arguments {
    /// A model's folder or its decoder's file; or hf:OWNER/REPO[/PATH] on the Hugging Face Hub
    model: PathBuf,

    /// What to reply to. Several are run as one batch. With none, each line of input is a turn of a chat
    #[arg(long = "prompt", value_name = "TEXT", allow_hyphen_values = true)]
    prompts: Vec<String>,

    /// A system message, which comes before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// More variables for the chat template, as in '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON")]
    template_variables: Option<String>,

    /// Continues the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "template_variables"])]
    raw: bool,

    /// For Whisper: a .npy, .npz or .pb file of input_features. Several are run as one batch
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompts", "system", "raw"])]
    features: Vec<PathBuf>,

    /// The language of the speech, such as de [default: detected]
    #[arg(long, value_name = "CODE", requires = "features", conflicts_with_all = ["prompts", "system", "raw"])]
    language: Option<String>,

    /// Translates the speech into English
    #[arg(long, requires = "features", conflicts_with_all = ["prompts", "system", "raw"])]
    translate: bool,

    /// Prints each reply when it has ended, as one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    search: SearchArguments,

    #[command(flatten)]
    compiler: CompileArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Choosing tokens (the defaults are the model's)")]
struct SearchArguments {
    /// The most tokens of a reply
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,

    /// Samples from the logits divided by this; 0 takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

    /// Samples from the K likeliest tokens; 0 means all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Samples from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// Samples from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,

    /// Above 1, discourages the tokens that have occurred
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f32>,

    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Searches with N beams, and does not sample
    #[arg(long, value_name = "N")]
    beams: Option<usize>,

    /// How much beam search favours long replies
    #[arg(long, value_name = "EXPONENT", allow_negative_numbers = true)]
    length_penalty: Option<f32>,
}

impl SearchArguments {
    fn amend(&self, mut options: GenerationOptions) -> GenerationOptions {
        macro_rules! amend {
            ($($name:ident),*) => {
                $(if let Some(value) = self.$name {
                    options = options.$name(value);
                })*
            };
        }
        // Beams come first, so that asking for sampling as well is refused and not overridden.
        amend!(beams, length_penalty, max_new_tokens, repetition_penalty);
        amend!(temperature, top_k, top_p, min_p, seed);
        options
    }
}

impl Arguments {
    fn prompt(&self, text: &str) -> Prompt {
        match &self.system {
            Some(system) => Prompt::Messages(vec![Message::system(system), Message::user(text)]),
            None if self.raw => Prompt::Raw(text.to_owned()),
            None => text.into(),
        }
    }

    fn speech(&self, file: &Path) -> Result<Prompt> {
        let features = match tensor_file::read(file)? {
            Contents::Single(stored) => stored.into_tensor()?,
            Contents::Archive(mut arrays) if arrays.len() == 1 => arrays.remove(0).1,
            Contents::Archive(arrays) => {
                let found = arrays
                    .into_iter()
                    .find(|(name, _)| name == "input_features");
                let Some((_, features)) = found else {
                    bail!("{file:?} has no array \"input_features\"");
                };
                features
            }
        };
        let speech = Speech::new(features).translate(self.translate);
        Ok(self.language.iter().fold(speech, Speech::language).into())
    }
}

pub fn execute(arguments: &Arguments) -> Result<()> {
    // A mistake in the arguments should not cost a download.
    arguments.search.amend(GenerationOptions::new()).check()?;
    let options = arguments.compiler.amend(Options::new(), true)?;
    let texts = arguments
        .prompts
        .iter()
        .map(|text| Ok(arguments.prompt(text)));
    let speeches = arguments.features.iter().map(|file| arguments.speech(file));
    let prompts = texts.chain(speeches).collect::<Result<Vec<_>>>()?;

    let path = model::locate_text_model(&arguments.model)?;
    let mut printer = Printer::new(arguments.json, prompts.len() <= 1)?;
    printer.show_waiting("loading the model");
    let mut model = TextModel::load(path, &options)?;
    if let Some(json) = &arguments.template_variables {
        model.set_template_variables(json)?;
    }
    let options = arguments.search.amend(model.generation_options());
    options.check()?;

    if prompts.is_empty() {
        chat::converse(arguments, &model, &options, &mut printer)?;
    } else {
        printer.show_waiting("generating");
        for reply in model.generate_batch(prompts, &options, |_, text| printer.piece(text))? {
            printer.reply(&reply);
        }
    }
    model.sessions().into_iter().for_each(report_fallbacks);
    printer.finish()
}
