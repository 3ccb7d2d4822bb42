//! The arguments that commands share: which model, on what inputs, compiled how.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use tachylite::{InstructionSet, Model, Options, Plan, Precision, Session, Target, Value};

use crate::text::tell;
use crate::{calibration, inputs, model};

/// A model with its inputs.
#[derive(Args)]
pub struct ModelArguments {
    /// An ONNX file, a saved model, or hf:OWNER/REPO/PATH for one on the Hugging Face Hub
    pub model: PathBuf,

    /// A .npy, .npz or .pb file. Unnamed ones bind in order; missing ones are generated
    #[arg(long = "input", value_name = "[NAME=]FILE")]
    pub inputs: Vec<PathBuf>,

    /// Fixes the size of a named dimension
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = sized)]
    dims: Vec<(String, usize)>,

    /// The seed of generated inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// A folder of typical inputs, with which --precision int8 also quantises activations
    #[arg(long, value_name = "DIR")]
    calibration: Option<PathBuf>,

    #[command(flatten)]
    pub compiler: CompileArguments,
}

impl ModelArguments {
    /// The model, and how long it took to read, without the time of a download.
    pub fn model(&self) -> Result<(Model, Duration)> {
        let path = model::locate(&self.model)?;
        let start = Instant::now();
        Ok((Model::load(path)?, start.elapsed()))
    }

    /// A value for each of the model's inputs, in order. An input with an initializer becomes one
    /// of them if it is given.
    pub fn inputs(&self, model: &mut Model) -> Result<Vec<Value>> {
        let options = self.fix_dims(model.options());
        let dims = Vec::from_iter(options.get_dims());
        inputs::gather(model, &self.inputs, &dims, self.seed)
    }

    /// The options that the model was saved with, if it was, as the arguments amend them.
    /// With `--calibration`, this runs the model on the samples.
    pub fn options(&self, model: &Model, offload_copy: bool) -> Result<Options> {
        let options = (self.compiler).amend(self.fix_dims(model.options()), offload_copy)?;
        let Some(folder) = &self.calibration else {
            return Ok(options);
        };
        ensure!(
            options.get_precision() == Precision::Int8,
            "--calibration is for --precision int8"
        );
        // Samples may have other sizes than --dim fixes.
        let original = self.compiler.amend(model.options(), true)?;
        let session = Session::new(model, &original.precision(Precision::Original))?;
        Ok(options.calibration(calibration::calibrate(&session, folder)?))
    }

    fn fix_dims(&self, options: Options) -> Options {
        let fix = |options: Options, (name, size): &(String, usize)| options.dim(name, *size);
        self.dims.iter().fold(options, fix)
    }
}

/// Where and how a model is compiled.
#[derive(Args)]
#[command(next_help_heading = "Compiling")]
pub struct CompileArguments {
    /// cpu, gpu, gpu:N, ref or auto; or a list in order of preference, as in gpu,cpu [default: auto]
    #[arg(long, value_name = "LIST", value_parser = target_list)]
    target: Option<String>,

    /// The CPU target's threads [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// original, f32, f16, bf16, int8 or int4; inputs and outputs keep their types [default: original]
    #[arg(long, value_name = "NAME")]
    precision: Option<Precision>,

    /// Leaves a node in the model's own types, whatever --precision says
    #[arg(long = "keep-precision", value_name = "NODE")]
    kept_nodes: Vec<String>,

    /// Runs a node on one target, given by its name or its position in --target
    #[arg(long = "pin-node", value_name = "NAME=TARGET", value_parser = named)]
    pinned_nodes: Vec<(String, String)>,

    /// Runs every node of an operator type on one target
    #[arg(long = "pin-operator", value_name = "TYPE=TARGET", value_parser = named)]
    pinned_operators: Vec<(String, String)>,

    /// The most bytes of weights that each GPU may hold, as in 500MB or 2GiB
    #[arg(long, value_name = "SIZE", value_parser = byte_count)]
    weight_budget: Option<u64>,

    /// Splits the batch, which is the dimension of this name, among the listed GPUs
    #[arg(long, value_name = "DIM")]
    split_batch: Option<String>,

    /// Whether GPUs use their matrix units [default: on]
    #[arg(long, value_enum, value_name = "SWITCH")]
    cooperative_matrices: Option<Switch>,

    /// The CPU target's vector instructions, such as avx2 [default: the widest there are]
    #[arg(long, value_name = "NAME")]
    instruction_set: Option<InstructionSet>,

    /// The most elements that a kernel moves at once: 1, 2, 4, 8 or 16 [default: by type]
    #[arg(long, value_name = "N")]
    vector_width: Option<usize>,

    /// Autotunes: times several tilings of each GPU kernel, and caches the fastest for later --tune runs
    #[arg(long)]
    tune: bool,

    /// Skips an optional compiler pass
    #[arg(long = "disable-pass", value_name = "NAME")]
    disabled_passes: Vec<String>,

    /// Skips all optional compiler passes
    #[arg(long)]
    no_optimize: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

impl CompileArguments {
    /// Some options, with what the arguments set in their place.
    pub fn amend(&self, mut options: Options, offload_copy: bool) -> Result<Options> {
        let targets = match &self.target {
            Some(list) => Target::parse_list(list)?,
            None => options.get_targets(),
        };
        let configured = targets
            .iter()
            .map(|target| self.configure(target.clone(), offload_copy));
        options = options.targets(configured);
        if let Some(precision) = self.precision {
            options = options.precision(precision);
        }
        if self.no_optimize {
            options = options.optimize(false);
        }
        if self.tune {
            options = options.on_tuning_progress(autotune_bar()?);
        }
        if let Some(dim) = &self.split_batch {
            options = options.split_batch(dim);
        }
        for name in &self.kept_nodes {
            options = options.keep_precision(name);
        }
        for name in &self.disabled_passes {
            options = options.disable_pass(name);
        }
        for (name, target) in &self.pinned_nodes {
            options = options.pin_node(name, position(target, &targets)?);
        }
        for (name, target) in &self.pinned_operators {
            options = options.pin_operator(name, position(target, &targets)?);
        }
        Ok(options)
    }

    /// The CPU gets a GPU's settings too, so that a saved `auto` has them where it finds one.
    fn configure(&self, mut target: Target, offload_copy: bool) -> Target {
        target = target.offload_copy(offload_copy);
        if self.tune {
            target = target.tune(true);
        }
        if let Some(switch) = self.cooperative_matrices {
            target = target.cooperative_matrices(switch == Switch::On);
        }
        if let Some(bytes) = self.weight_budget {
            target = target.weight_budget(bytes);
        }
        if let Some(instruction_set) = self.instruction_set {
            target = target.instruction_set(instruction_set);
        }
        if let Some(width) = self.vector_width {
            target = target.vector_width(width);
        }
        match self.threads {
            Some(threads) => target.threads(threads.get()),
            None => target,
        }
    }
}

/// Shows the progress of autotuning as a bar, if there is a terminal.
fn autotune_bar() -> Result<impl Fn(usize, usize) + Send + Sync + 'static> {
    let style = ProgressStyle::with_template("tuning {wide_bar} {pos}/{len} {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    Ok(move |done: usize, total: usize| {
        if bar.is_finished() {
            bar.reset();
        }
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        if done >= total {
            bar.finish_and_clear();
        }
    })
}

/// Reports the nodes that do not run on the target that was wanted for them.
pub fn report_fallbacks(session: &Session) {
    const MOST_SHOWN: usize = 5;
    let plans = session.plans();
    let fallbacks: Vec<_> = plans.iter().flat_map(Plan::fallbacks).collect();
    for fallback in fallbacks.iter().take(MOST_SHOWN) {
        tell("note", fallback);
    }
    if fallbacks.len() > MOST_SHOWN {
        let more = fallbacks.len() - MOST_SHOWN;
        tell(
            "note",
            format_args!("so do {more} more; `tachylite inspect --compiled` shows why"),
        );
    }
}

/// The position among `targets` of the one that `given` names or numbers.
fn position(given: &str, targets: &[Target]) -> Result<usize> {
    let names: Vec<String> = targets.iter().map(Target::to_string).collect();
    let numbered = given.parse().ok().filter(|&number| number < targets.len());
    numbered
        .or_else(|| {
            let named = given.parse::<Target>().ok()?.to_string();
            names.iter().position(|name| *name == named)
        })
        .with_context(|| {
            format!(
                "cannot pin to {given:?}: the targets are {}",
                names.join(",")
            )
        })
}

/// Checks the spelling alone, so that a typing error is one of usage and a missing device is not.
fn target_list(text: &str) -> Result<String> {
    // `auto` looks for devices, which `--help` and a usage error should not wait for.
    if text != "auto" {
        Target::parse_list(text)?;
    }
    Ok(text.to_owned())
}

/// Names come from models and may hold `=` themselves.
fn named(text: &str) -> Result<(String, String)> {
    let (name, value) = text.rsplit_once('=').context("the = is missing")?;
    ensure!(!name.is_empty(), "the name is missing");
    Ok((name.to_owned(), value.to_owned()))
}

fn sized(text: &str) -> Result<(String, usize)> {
    let (name, size) = named(text)?;
    Ok((name, size.parse().context("a size is a whole number")?))
}

fn byte_count(text: &str) -> Result<u64> {
    Ok(parse_size::parse_size(text)?)
}
