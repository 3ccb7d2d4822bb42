//! Operators on strings, which are host kernels.

use std::sync::Arc;

use tachylite_frontend::Value;
use tachylite_host::{
    Case, FullMatch, NgramCounter, NgramPool, Normalizer, Pattern, Tokenizer, Tokens,
};
use tachylite_ir::{DType, Dim, HostKernel, Result, Tensor, TensorType, bail, ensure};

use crate::import::Node;

/// Unicode changes case alike in every language but these.
const LANGUAGES_WITH_OWN_CASES: [&str; 3] = ["az", "lt", "tr"];

fn strings(node: Node, position: usize) -> Result<Value> {
    let x = node.input(position);
    require!(x.dtype() == DType::String, "takes strings, not {x}");
    Ok(x)
}

/// The result of a kernel that gives one element for each of its first input's.
pub fn map_elements<'a>(
    kernel: Arc<dyn HostKernel>,
    inputs: &[Value<'a>],
    dtype: DType,
) -> Value<'a> {
    let ty = TensorType::new(dtype, inputs[0].shape());
    inputs[0].tracer.call(kernel, inputs, &[ty])[0]
}

pub fn format(numbers: Value) -> Value {
    map_elements(tachylite_host::format_numbers(), &[numbers], DType::String)
}

/// The numbers that strings spell, in the widest type of the kind of `dtype`.
pub fn parse(strings: Value, dtype: DType) -> Value {
    let wide = match dtype.is_integer() {
        true => DType::I64,
        false => DType::F64,
    };
    map_elements(tachylite_host::parse_numbers(wide), &[strings], wide)
}

pub fn concat(node: Node) -> Result<Value> {
    let [left, right] = [strings(node, 0)?, strings(node, 1)?];
    let shape = node.tracer.broadcast_shapes(&left.shape(), &right.shape());
    let pair = [left, right].map(|side| side.broadcast_to(&shape));
    let kernel = tachylite_host::join_strings();
    Ok(map_elements(kernel, &pair, DType::String))
}

pub fn split(node: Node) -> Result<Vec<Value>> {
    let delimiter = node.optional_text("delimiter").unwrap_or_default();
    let splits = usize::try_from(node.int("maxsplit", -1)).unwrap_or(usize::MAX);
    let kernel = tachylite_host::split_strings(delimiter.to_owned(), splits.saturating_add(1));
    node.call_unranked(kernel, &[strings(node, 0)?], &[DType::String, DType::I64])
}

pub fn normalize(node: Node) -> Result<Value> {
    let x = strings(node, 0)?;
    ensure!(
        x.rank() == 1 || (x.rank() == 2 && node.tracer.equal(x.dim(0), 1)),
        InvalidInput,
        "takes one row of strings, not {x}"
    );
    let locale = node.optional_text("locale").unwrap_or_default();
    let language = locale.split(['_', '-', '.']).next().unwrap_or_default();
    ensure!(
        !LANGUAGES_WITH_OWN_CASES.contains(&&*language.to_lowercase()),
        Unsupported,
        "the locale {locale:?} is not supported"
    );
    let case = match node.choice("case_change_action", &["NONE", "LOWER", "UPPER"])? {
        "LOWER" => Case::Lower,
        "UPPER" => Case::Upper,
        _ => Case::Unchanged,
    };
    let stop_words = node.texts("stopwords").unwrap_or_default();
    let is_case_sensitive = node.flag("is_case_sensitive", false);
    let kernel = node.cached(|| Ok(Normalizer::new(stop_words, is_case_sensitive, case)))?;
    Ok(match stop_words.is_empty() && x.count() != 0 {
        true => map_elements(kernel, &[x], DType::String),
        false => node.call_unranked(kernel, &[x], &[DType::String])?[0],
    })
}

pub fn full_match(node: Node) -> Result<Value> {
    let kernel = node.cached(|| FullMatch::new(node.required("pattern", Node::optional_text)?))?;
    Ok(map_elements(kernel, &[strings(node, 0)?], DType::Bool))
}

fn tokens(node: Node) -> Result<Tokens> {
    Ok(
        match (node.texts("separators"), node.optional_text("tokenexp")) {
            (Some([only]), _) if only.is_empty() => Tokens::Characters,
            (Some(separators @ [_, ..]), _) => {
                let patterns = separators.iter().map(|pattern| Pattern::new(pattern));
                Tokens::Between(patterns.collect::<Result<_>>()?)
            }
            (_, Some(".")) => Tokens::Characters,
            (_, Some(pattern)) if !pattern.is_empty() => Tokens::Matching(Pattern::new(pattern)?),
            _ => bail!(InvalidModel, "needs either separators or tokenexp"),
        },
    )
}

pub fn tokenize(node: Node) -> Result<Value> {
    let x = strings(node, 0)?;
    require!(
        matches!(x.rank(), 1 | 2),
        "takes a vector or a matrix, not {x}"
    );
    let kernel = node.cached(|| {
        let (tokens, shortest) = (tokens(node)?, node.positive("mincharnum", None)?);
        require!(
            shortest == 1 || !matches!(tokens, Tokens::Characters),
            "mincharnum is {shortest}, but each token is one character"
        );
        Ok(Tokenizer {
            tokens,
            shortest,
            has_marks: node.required("mark", Node::optional_int)? != 0,
            padding: node.required("pad_value", Node::optional_text)?.to_owned(),
        })
    })?;
    // As in onnxruntime, no texts get no new axis.
    Ok(match x.count() == 0 {
        true => x.reshape(&[x.dims(..x.last_axis()), vec![Dim::ZERO]].concat()),
        false => node.call_unranked(kernel, &[x], &[DType::String])?[0],
    })
}

pub fn murmur_hash(node: Node) -> Value {
    let dtype = match node.flag("positive", true) {
        true => DType::U32,
        false => DType::I32,
    };
    let kernel = tachylite_host::murmur_hash(node.int("seed", 0) as u32, dtype);
    map_elements(kernel, &[node.input(0)], dtype)
}

fn ngram_counter(node: Node) -> Result<NgramCounter> {
    let tokens = match node.texts("pool_strings") {
        Some(strings) => Tensor::from_strings([strings.len()], strings)?,
        None => Tensor::vector(node.required("pool_int64s", Node::ints)?),
    };
    let mode = node.choice("mode", &["TF", "IDF", "TFIDF"])?;
    let pool = NgramPool {
        tokens: &tokens,
        starts: node.required("ngram_counts", Node::ints)?,
        columns: node.required("ngram_indexes", Node::ints)?,
        weights: (node.floats("weights")).filter(|weights| mode != "TF" && !weights.is_empty()),
        lengths: node.positive("min_gram_length", None)?
            ..=node.positive("max_gram_length", None)?,
    };
    let skips = node.required("max_skip_count", Node::optional_int)?;
    require!(skips >= 0, "max_skip_count is negative");
    NgramCounter::new(pool, skips as usize, mode == "IDF")
}

pub fn tf_idf(node: Node) -> Result<Value> {
    let (x, kernel) = (node.input(0), node.cached(|| ngram_counter(node))?);
    let shape = [x.dims(..x.last_axis()), vec![kernel.width().into()]].concat();
    let ty = TensorType::new(DType::F32, shape);
    Ok(node.tracer.call(kernel, &[x], &[ty])[0])
}
